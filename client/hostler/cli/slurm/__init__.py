"""Reads a Slurm batch script as a job."""
