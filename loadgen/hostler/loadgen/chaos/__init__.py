"""Faults against a live cluster under load, judged by the marks that its jobs leave."""
