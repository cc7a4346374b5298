global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: triq
    basic_auth:
      username: monitor
      password_file: /run/secrets/monitor-password
    static_configs:
      - targets: ["triq-1:18083", "triq-2:18083", "triq-3:18083"]
