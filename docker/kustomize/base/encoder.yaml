# The name has one DNS record for each ready encoder. A lease lives in one pod, so calls must not
# be spread by a load balancer.
apiVersion: v1
kind: Service
metadata:
  name: mmhandoff-encoder
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: mmhandoff-encoder
  ports:
    - {name: grpc, port: 50051, appProtocol: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: mmhandoff-encoder
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: mmhandoff-encoder
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mmhandoff-encoder
spec:
  replicas: 2
  progressDeadlineSeconds: 2400  # longer than the startup probe allows
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: mmhandoff-encoder
  template:
    metadata:
      labels:
        app.kubernetes.io/name: mmhandoff-encoder
    spec:
      terminationGracePeriodSeconds: 70  # longer than preStop and --drain-seconds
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
              app.kubernetes.io/name: mmhandoff-encoder
      containers:
        - name: encoder
          image: mmhandoff
          args:
            - encoder
            - --model=$(MODEL)
            - --dtype=$(DTYPE)
            - --max-prompt-tokens=$(MAX_MODEL_LEN)
            - --device=cuda  # `auto` would run on the CPU if the pod had no GPU
            - --listen=0.0.0.0:50051
            - --advertise=$(POD_IP):50051
            - --bulk-listen=0.0.0.0:50061
            - --no-shared-memory  # no reader is in this pod
            - --allow-encoder=mmhandoff-encoder:50051  # to share a request with the others
            - --token-file=/etc/mmhandoff/token
            - --max-requests=96  # 32 for each engine pod, and for the extra one of a rollout
            - --decode-threads=4
            - --drain-seconds=25
            - --log-format=json
          envFrom:
            - configMapRef: {name: mmhandoff-settings}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: MMHANDOFF_METRICS_LISTEN, value: "0.0.0.0:9090"}
            - {name: OMP_NUM_THREADS, value: "4"}  # torch counts the node's cores
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: bulk, containerPort: 50061}
            - {name: metrics, containerPort: 9090}
          # An encoder listens only once its model is loaded. This allows half an hour.
          startupProbe: {grpc: {port: 50051}, periodSeconds: 5, failureThreshold: 360}
          readinessProbe: {grpc: {port: 50051}, periodSeconds: 5, timeoutSeconds: 3}
          livenessProbe: {grpc: {port: 50051}, timeoutSeconds: 5, failureThreshold: 6}
          # The cluster's DNS may give the old records for 30 s, and callers ask it every 3 s. Until
          # then a caller may know this pod, and not the pod that replaces it.
          lifecycle:
            preStop: {exec: {command: [sleep, "35"]}}
          resources:
            requests: {cpu: "4", memory: 24Gi}
            limits: {memory: 24Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
            - {name: token, mountPath: /etc/mmhandoff, readOnly: true}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: token, secret: {secretName: mmhandoff-token}}
