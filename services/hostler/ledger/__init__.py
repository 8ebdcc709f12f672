"""The state that every service builds from the one stream of events."""
