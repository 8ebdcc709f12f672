"""What is run on a cluster's own machine: `hostler up`, credentials, backups, `doctor` and trials."""
