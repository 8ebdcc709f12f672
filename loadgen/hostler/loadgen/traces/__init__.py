"""Reads the job histories, and the lists of nodes, that people have."""
