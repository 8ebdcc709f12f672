"""Generates or reads workloads, and plays them on a live cluster or a simulated one."""
