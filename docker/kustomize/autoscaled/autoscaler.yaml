apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: mmhandoff-encoder
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: mmhandoff-encoder}
  minReplicas: 2
  maxReplicas: 8
  # Whichever asks for more pods wins.
  metrics:
    # It rises before requests wait, but cannot pass 1, and stays low when decoding is the limit.
    - type: Pods
      pods:
        metric: {name: mmhandoff_tower_utilisation}
        target: {type: AverageValue, averageValue: 700m}
    # Items that are being decoded or encoded, or wait for either. It grows with the overload.
    - type: Pods
      pods:
        metric: {name: mmhandoff_tower_queue}
        target: {type: AverageValue, averageValue: "8"}
  behavior:
    # A new pod takes minutes to load its model, and the signals stay high meanwhile.
    scaleUp:
      stabilizationWindowSeconds: 60
      policies:
        - {type: Pods, value: 2, periodSeconds: 180}
    # A pod that goes takes its cached files and rows with it.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
