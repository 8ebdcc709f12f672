"""Which node, GPUs and cores?"""
