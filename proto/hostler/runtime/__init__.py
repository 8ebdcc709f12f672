"""What every long-running Hostler process shares: start-up, logs, health and pacing."""
