# The base, with monitoring and an autoscaler for the encoders. It needs the Prometheus Operator,
# and prometheus-adapter with the rules in adapter-values.yaml.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [../base, monitor.yaml, autoscaler.yaml]

patches:
  # Otherwise each `kubectl apply` would undo the autoscaler's work.
  - target: {kind: Deployment, name: mmhandoff-encoder}
    patch: '[{"op": "remove", "path": "/spec/replicas"}]'
