"""A whole cluster on one machine: what `hostler up` runs."""
