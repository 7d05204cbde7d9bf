apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: mmhandoff
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/part-of: mmhandoff
  podMetricsEndpoints:
    - {port: metrics, interval: 10s}  # the encoders
    - {port: http, interval: 10s}  # vLLM's own metrics
