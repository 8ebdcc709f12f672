"""Programs that run inside jobs, also with an image's own Python. They use the standard library alone."""
