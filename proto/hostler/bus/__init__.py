"""NATS, as Hostler uses it. No other package imports the NATS client."""
