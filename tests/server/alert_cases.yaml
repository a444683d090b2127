# For `promtool test rules`. Each replica is named for what is wrong with it, and has a sample a minute.
rule_files: [../../deploy/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="visualgen", instance="well"}', values: 1x60}
      - {series: 'visualgen_ready{instance="well"}', values: 0x9 1x50}
      - {series: 'visualgen_worker_stalls_total{instance="well"}', values: 0x60}
      - {series: 'visualgen_workers_started_total{instance="well"}', values: 0x9 1x20 2x29}
      - {series: 'visualgen_generations_total{instance="well", status="completed"}', values: 0+50x60}
      - {series: 'visualgen_generations_total{instance="well", status="failed"}', values: 0+1x60}
      - {series: 'visualgen_waiting{instance="well"}', values: 3x60}
      - {series: 'visualgen_running{instance="well"}', values: 2x60}
      - {series: 'visualgen_queue_limit{instance="well"}', values: 256x60}
      - {series: 'visualgen_queue_wait_seconds_sum{instance="well"}', values: 0+30x60}
      - {series: 'visualgen_queue_wait_seconds_count{instance="well"}', values: 0+1x60}
      - {series: 'up{job="visualgen", instance="down"}', values: 0x60}
      - {series: 'visualgen_ready{instance="loading"}', values: 0x60}
      - {series: 'visualgen_worker_stalls_total{instance="stalled"}', values: 0x49 1x10}
      - {series: 'visualgen_workers_started_total{instance="dying"}', values: 1x14 2x14 3x14 4x15}
      - {series: 'visualgen_generations_total{instance="failing", status="completed"}', values: 0+9x60}
      - {series: 'visualgen_generations_total{instance="failing", status="failed"}', values: 0+1x60}
      - {series: 'visualgen_waiting{instance="full"}', values: 250x60}
      - {series: 'visualgen_running{instance="full"}', values: 2x60}
      - {series: 'visualgen_queue_limit{instance="full"}', values: 256x60}
      - {series: 'visualgen_queue_wait_seconds_sum{instance="slow"}', values: 0+600x60}
      - {series: 'visualgen_queue_wait_seconds_count{instance="slow"}', values: 0+1x60}
    promql_expr_test:
      - eval_time: 8m
        expr: sum by (alertname) (ALERTS{alertstate="firing", severity="critical"})
        exp_samples:
          - {labels: '{alertname="VisualgenNoneReady"}', value: 1}
      - eval_time: 60m
        expr: sum by (alertname, instance) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="VisualgenDown", instance="down"}', value: 1}
          - {labels: '{alertname="VisualgenNotReady", instance="loading"}', value: 1}
          - {labels: '{alertname="VisualgenWorkerStalled", instance="stalled"}', value: 1}
          - {labels: '{alertname="VisualgenWorkerKeepsDying", instance="dying"}', value: 1}
          - {labels: '{alertname="VisualgenGenerationsFail", instance="failing"}', value: 1}
          - {labels: '{alertname="VisualgenQueueNearlyFull", instance="full"}', value: 1}
          - {labels: '{alertname="VisualgenLongWaits", instance="slow"}', value: 1}
