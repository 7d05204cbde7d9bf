# Scrapes services on this host. Any job names will do: see docs/monitoring.md.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: mmhandoff-encoder
    static_configs:
      - targets: ["127.0.0.1:9091"] # --metrics-listen of each encoder
  - job_name: mmhandoff-prefill
    static_configs:
      - targets: ["127.0.0.1:9092"] # --metrics-listen of each prefill service
  - job_name: mmhandoff-serve
    static_configs:
      - targets: ["127.0.0.1:8000"] # --listen of `mmhandoff serve`
