"""A study as one HTML file."""

from hostler.loadgen.page.document import render

__all__ = ["render"]
