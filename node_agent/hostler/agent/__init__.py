"""Makes a machine match its orders, and reports what it is doing."""
