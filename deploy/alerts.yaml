# Prometheus's alert rules for servers that are scraped as the job `visualgen`. Fit the times to your model.
groups:
  - name: visualgen
    rules:
      - alert: VisualgenNoneReady
        expr: absent(visualgen_ready == 1)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: No replica is ready for work.

      - alert: VisualgenDown
        expr: up{job="visualgen"} == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} does not answer, or refuses Prometheus's key."

      - alert: VisualgenNotReady
        expr: visualgen_ready == 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has not been ready for half an hour. Its /health says why."

      - alert: VisualgenWorkerStalled
        expr: increase(visualgen_worker_stalls_total[30m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has replaced a worker that made no progress."

      - alert: VisualgenWorkerKeepsDying
        expr: increase(visualgen_workers_started_total[1h]) > 2.5
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has loaded the model three times or more in an hour."

      - alert: VisualgenGenerationsFail
        expr: |
          sum by (instance) (rate(visualgen_generations_total{status="failed"}[30m]))
            / sum by (instance) (rate(visualgen_generations_total[30m])) > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the generations on {{ $labels.instance }} fail."

      - alert: VisualgenQueueNearlyFull
        expr: (visualgen_waiting + visualgen_running) / visualgen_queue_limit > 0.8
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} will soon answer 429."

      - alert: VisualgenLongWaits
        expr: |
          rate(visualgen_queue_wait_seconds_sum[30m]) / rate(visualgen_queue_wait_seconds_count[30m]) > 300
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Requests wait {{ $value | humanizeDuration }} on average for {{ $labels.instance }}."
