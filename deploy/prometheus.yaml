# Scrapes each replica of kubernetes.yaml. Add these entries to your own Prometheus's config.
rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: visualgen
    scrape_interval: 15s
    authorization:
      credentials_file: /etc/prometheus/visualgen/api-key  # mount the Secret in that folder
    # The headless Service lists every replica by name, ready or not. `default` is the namespace.
    # Outside Kubernetes, list the servers under static_configs instead.
    dns_sd_configs:
      - names: [_http._tcp.visualgen-pods.default.svc.cluster.local]
