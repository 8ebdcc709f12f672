"""May this be done, and could it ever run here?"""
