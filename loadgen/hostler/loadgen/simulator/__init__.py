"""Another shell round the services' own policy and `apply`, with virtual time and virtual nodes."""
