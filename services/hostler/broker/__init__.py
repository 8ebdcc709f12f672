"""How do several jobs share one GPU's memory?"""
