"""Generates workloads and plays them against a cluster."""
