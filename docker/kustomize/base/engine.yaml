# vLLM's OpenAI API. Any pod can answer any request.
apiVersion: v1
kind: Service
metadata:
  name: mmhandoff-engine
spec:
  selector:
    app.kubernetes.io/name: mmhandoff-engine
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: mmhandoff-engine
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: mmhandoff-engine
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mmhandoff-engine
spec:
  replicas: 2
  progressDeadlineSeconds: 2400  # longer than the startup probe allows
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: mmhandoff-engine
  template:
    metadata:
      labels:
        app.kubernetes.io/name: mmhandoff-engine
    spec:
      terminationGracePeriodSeconds: 150  # longer than preStop and --shutdown-timeout
      automountServiceAccountToken: false
      enableServiceLinks: false  # they would be more variables named MMHANDOFF_*
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: mmhandoff-engine
      containers:
        - name: engine
          image: mmhandoff-vllm
          args:
            - vllm
            - serve
            - $(MODEL)
            - --dtype=$(DTYPE)
            - --max-model-len=$(MAX_MODEL_LEN)
            - --encoder=mmhandoff-encoder:50051
            # Where workers may fetch rows. By the name alone, a worker whose DNS answer is older
            # than the API server's would refuse a new encoder.
            - --allow-encoder=mmhandoff-encoder:50051
            - --allow-encoder=$(POD_NETWORK)
            - --token-file=/etc/mmhandoff/token
            - --host=0.0.0.0
            - --port=8000
            - --shutdown-timeout=120  # by default, vLLM aborts its requests on SIGTERM
          envFrom:
            - configMapRef: {name: mmhandoff-settings}
          env:
            - name: VLLM_API_KEY
              valueFrom: {secretKeyRef: {name: mmhandoff-api-key, key: key}}
          ports:
            - {name: http, containerPort: 8000}
          # /health does not depend on the encoders, so chats with no media outlive them.
          startupProbe:
            {httpGet: {path: /health, port: http}, periodSeconds: 5, failureThreshold: 360}
          readinessProbe:
            {httpGet: {path: /health, port: http}, periodSeconds: 5, timeoutSeconds: 3}
          livenessProbe:
            {httpGet: {path: /health, port: http}, timeoutSeconds: 5, failureThreshold: 6}
          # For the pod to leave the Service, and for its last chats to reach vLLM's scheduler.
          lifecycle:
            preStop: {exec: {command: [sleep, "15"]}}
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}  # the image's HOME, so vLLM's caches are here
            - {name: shm, mountPath: /dev/shm}  # vLLM's processes need more than the usual 64 MB
            - {name: token, mountPath: /etc/mmhandoff, readOnly: true}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
        - {name: token, secret: {secretName: mmhandoff-token}}
