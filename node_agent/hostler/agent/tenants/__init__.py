"""The tenants of shared cards: measuring them, capping them, and moving them as the broker plans."""
