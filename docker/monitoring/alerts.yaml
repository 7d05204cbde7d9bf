# The thresholds are starting points. docs/monitoring.md says what to do about each alert.
groups:
  - name: mmhandoff
    rules:
      # A target is ours if it has given mmhandoff_build_info, whatever its job is called.
      - alert: MmhandoffDown
        expr: up == 0 and on (job, instance) max_over_time(mmhandoff_build_info[1d])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} of {{ $labels.job }} cannot be scraped."

      # Bad requests and cancellations are the caller's, so they are not failures.
      - alert: MmhandoffRequestsFailing
        expr: |
          sum by (job, method) (rate(mmhandoff_calls_total{method=~"Encode|Generate|chat", code=~"INTERNAL|UNAVAILABLE|DATA_LOSS|DEADLINE_EXCEEDED"}[5m]))
            / sum by (job, method) (rate(mmhandoff_calls_total{method=~"Encode|Generate|chat"}[5m]))
            > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.method }} calls to {{ $labels.job }} fail."

      - alert: MmhandoffModelMismatch
        expr: sum by (job) (rate(mmhandoff_refusals_total{rule="model.mismatch"}[5m])) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} is given handoffs from an encoder with another model or dtype."

      - alert: MmhandoffTowerStuck
        expr: |
          rate(mmhandoff_tower_busy_seconds_total[5m]) > 0.9
            and rate(mmhandoff_tower_batch_size_count[5m]) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The vision tower of {{ $labels.instance }} has been in one batch for over 5 minutes."

      - alert: MmhandoffOverloaded
        expr: |
          sum by (job, method) (rate(mmhandoff_calls_total{method=~"Encode|Generate|chat", code="RESOURCE_EXHAUSTED"}[5m]))
            / sum by (job, method) (rate(mmhandoff_calls_total{method=~"Encode|Generate|chat"}[5m]))
            > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} turns away {{ $value | humanizePercentage }} of {{ $labels.method }} calls."

      - alert: MmhandoffTowersSaturated
        expr: avg by (job) (rate(mmhandoff_tower_busy_seconds_total[5m])) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The vision towers of {{ $labels.job }} are {{ $value | humanizePercentage }} busy."

      # Both `serve` and prefill have this histogram, and one job may hold the two.
      - alert: MmhandoffSlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (job, role, le) (
            rate(mmhandoff_time_to_first_token_seconds_bucket[5m])
              * on (job, instance) group_left (role) max by (job, instance, role) (mmhandoff_build_info)
          )) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "In {{ $labels.role }} of {{ $labels.job }}, 5% of first tokens take over 10 s."
