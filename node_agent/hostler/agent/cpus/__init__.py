"""Which cores the members run on, how that is enforced, and what they make of them."""
