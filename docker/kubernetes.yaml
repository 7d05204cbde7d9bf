# Each pod holds an encoder and a prefill service that share memory. Call both services of one pod:
# mmhandoff-0.mmhandoff:50051 and :50052. docs/kubernetes.md has what to do first.
apiVersion: v1
kind: Service
metadata:
  name: mmhandoff
spec:
  clusterIP: None  # a lease lives in one pod, so calls must not be spread
  selector:
    app.kubernetes.io/name: mmhandoff
  ports:
    - {name: encoder, port: 50051, appProtocol: grpc}
    - {name: prefill, port: 50052, appProtocol: grpc}
    - {name: encoder-metrics, port: 9091}
    - {name: prefill-metrics, port: 9092}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: mmhandoff
data:
  MMHANDOFF_MODEL: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  MMHANDOFF_TOKEN_FILE: /etc/mmhandoff/token
  MMHANDOFF_LOG_FORMAT: json
  MMHANDOFF_DRAIN_SECONDS: "25"
  MMHANDOFF_MAX_HELD_BYTES: "4294967296"
  OMP_NUM_THREADS: "2"  # torch counts the node's cores, not the container's
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: mmhandoff
spec:
  serviceName: mmhandoff
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: mmhandoff
  template:
    metadata:
      labels:
        app.kubernetes.io/name: mmhandoff
    spec:
      terminationGracePeriodSeconds: 40  # longer than preStop and MMHANDOFF_DRAIN_SECONDS
      automountServiceAccountToken: false
      enableServiceLinks: false  # they would be more variables named MMHANDOFF_*
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: encoder
          image: &image registry.example/mmhandoff:0.2.0
          args: [encoder, "--listen=0.0.0.0:50051", "--advertise=127.0.0.1:50051"]
          envFrom: &settings
            - configMapRef: {name: mmhandoff}
          env:
            - {name: MMHANDOFF_METRICS_LISTEN, value: "0.0.0.0:9091"}
          ports:
            - {name: encoder, containerPort: 50051}
            - {name: encoder-metrics, containerPort: 9091}
          # A service listens only once its model is loaded. This allows half an hour.
          startupProbe: {grpc: {port: 50051}, periodSeconds: 5, failureThreshold: 360}
          readinessProbe: {grpc: {port: 50051}, periodSeconds: 5, timeoutSeconds: 3}
          livenessProbe: {grpc: {port: 50051}, timeoutSeconds: 5, failureThreshold: 6}
          # A draining service takes no new request, so the pod must first leave the Service.
          lifecycle: &linger
            preStop: {exec: {command: [sleep, "5"]}}
          # Shared memory counts against the container that writes it, which is this one.
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi}
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: &mounts
            - {name: rows, mountPath: /dev/shm}
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
            - {name: token, mountPath: /etc/mmhandoff, readOnly: true}
        - name: prefill
          image: *image
          args: [prefill, "--listen=0.0.0.0:50052", "--allow-encoder=127.0.0.1:50051"]
          envFrom: *settings
          env:
            - {name: MMHANDOFF_METRICS_LISTEN, value: "0.0.0.0:9092"}
          ports:
            - {name: prefill, containerPort: 50052}
            - {name: prefill-metrics, containerPort: 9092}
          startupProbe: {grpc: {port: 50052}, periodSeconds: 5, failureThreshold: 360}
          readinessProbe: {grpc: {port: 50052}, periodSeconds: 5, timeoutSeconds: 3}
          livenessProbe: {grpc: {port: 50052}, timeoutSeconds: 5, failureThreshold: 6}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi}
          lifecycle: *linger
          securityContext: *confined
          volumeMounts: *mounts
      volumes:
        - name: rows
          emptyDir: {medium: Memory, sizeLimit: 5Gi}  # more than MMHANDOFF_MAX_HELD_BYTES
        - name: models
          emptyDir: {}
        - name: tmp
          emptyDir: {}
        - name: token
          secret: {secretName: mmhandoff-token}
