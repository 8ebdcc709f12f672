"""The CPU allocator. It lends the cores that are not booked, as advice. docs/cpus.md explains it."""
