"""Moves a job's GPU memory to host RAM and back, and freezes the job in between."""
