# Scrapes one gateway, which has the figures of every service and agent. docs/monitoring.md says more.
global:
  scrape_interval: 30s
  evaluation_interval: 30s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: hostler
    authorization:
      credentials_file: token  # hostler token create prometheus > token
    # scheme: https
    # tls_config: {ca_file: ca.pem}
    static_configs:
      - targets: ["127.0.0.1:8470"]
