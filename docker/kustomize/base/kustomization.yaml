# Encoders and vLLM as separate Deployments. docs/kubernetes.md has what to do first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [encoder.yaml, engine.yaml]

labels:
  - pairs: {app.kubernetes.io/part-of: mmhandoff}
    includeTemplates: true

images:
  - {name: mmhandoff, newName: registry.example/mmhandoff, newTag: 0.2.0}
  - {name: mmhandoff-vllm, newName: registry.example/mmhandoff-vllm, newTag: 0.2.0}

# Both Deployments read these, so they agree on the model.
configMapGenerator:
  - name: mmhandoff-settings
    literals:
      - MODEL=Qwen/Qwen3-VL-8B-Instruct
      - DTYPE=bfloat16
      - MAX_MODEL_LEN=32768
      - POD_NETWORK=10.0.0.0/8  # your cluster's pod CIDR
