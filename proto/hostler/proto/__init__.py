"""What Hostler's parts say to each other and store: types, units and limits."""
