# A whole configuration for one server on this machine. See docs/monitoring.md.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [rules.yaml]
scrape_configs:
  - job_name: tidelane # The rules go by this name.
    authorization:
      credentials_file: token
    follow_redirects: false # A standby points at the leader, which would then count twice.
    static_configs:
      - targets: ["127.0.0.1:7420"]
