# Values for prometheus-adapter's Helm chart. They define the two metrics that autoscaler.yaml reads.
rules:
  custom:
    - seriesQuery: mmhandoff_tower_busy_seconds_total{namespace!="",pod!=""}
      resources: &by-pod
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {as: mmhandoff_tower_utilisation}
      metricsQuery: sum by (<<.GroupBy>>) (rate(<<.Series>>{<<.LabelMatchers>>}[1m]))
    - seriesQuery: mmhandoff_queue_depth{queue="tower",namespace!="",pod!=""}
      resources: *by-pod
      name: {as: mmhandoff_tower_queue}
      metricsQuery: >-
        sum by (<<.GroupBy>>) (avg_over_time(<<.Series>>{queue="tower",<<.LabelMatchers>>}[1m]))
