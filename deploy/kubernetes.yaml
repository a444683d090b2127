# Two replicas, each with one GPU and a storage of its own. docs/guides/deploy.md explains it.
#
# NOT RUN: this file is linted, and a Kubernetes API server has accepted it, but we have started no pod from it.
#
# Name your own image below, and first create the Secret `visualgen`, which holds `api-key` and perhaps `hf-token`.

# A StatefulSet, since a job lives in one replica's storage, and that replica must come back with its name and its disk.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: visualgen
spec:
  replicas: 2
  serviceName: visualgen-pods
  podManagementPolicy: Parallel  # they load side by side; an update still takes one at a time
  persistentVolumeClaimRetentionPolicy:
    whenScaled: Retain  # a replica that is scaled away may have jobs waiting
    whenDeleted: Retain
  selector:
    matchLabels:
      app.kubernetes.io/name: visualgen
  template:
    metadata:
      labels:
        app.kubernetes.io/name: visualgen
    spec:
      terminationGracePeriodSeconds: 660  # the preStop pause, then --drain_seconds, then time to exit
      enableServiceLinks: false  # they would add variables that look like our settings, such as VISUALGEN_PORT
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: server
          image: registry.example.com/visualgen:0.1.0
          # These follow the image's entry point, which sets the address, the storage and JSON logs.
          args:
            - nvidia/Cosmos3-Super-Image2Video-4Step
            - --visual_gen_args=configs/cosmos3-super-fp8-1gpu.yaml
            - --drain_seconds=600
          env:
            - name: VISUALGEN_API_KEY
              valueFrom:
                secretKeyRef:
                  name: visualgen
                  key: api-key
            - name: HF_TOKEN  # for a gated model
              valueFrom:
                secretKeyRef:
                  name: visualgen
                  key: hf-token
                  optional: true
          ports:
            - name: http
              containerPort: 8000
          # An hour to download, load and warm up. The server cannot itself notice a GPU that hangs in the warm-up.
          startupProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # Not /health: that fails while the server replaces its worker, which needs no restart of the pod.
          livenessProbe:
            httpGet:
              path: /health/live
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec:
                command: [sleep, "10"]  # requests still arrive until every node has heard that this pod is going
          resources:
            requests:
              cpu: "8"  # clips are encoded on the CPU
              memory: 96Gi
            limits:
              memory: 96Gi
              nvidia.com/gpu: 1  # of 80 GB, for this model; one for each rank of the config
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: data
              mountPath: /data
            - name: cache
              mountPath: /cache
            - name: tmp
              mountPath: /tmp
            - name: shm
              mountPath: /dev/shm
      volumes:
        - name: tmp
          emptyDir: {}
        - name: shm  # several ranks need more than the default 64 MiB for NCCL
          emptyDir:
            medium: Memory
            sizeLimit: 8Gi
  volumeClaimTemplates:
    - metadata:
        name: data  # jobs and results: a block device, as SQLite's locks are not safe on NFS
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 100Gi
    - metadata:
        name: cache  # weights and compiled kernels
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 200Gi
---
# Any replica that is ready: http://visualgen:8000.
apiVersion: v1
kind: Service
metadata:
  name: visualgen
spec:
  # A client comes back for its receipt or its image. Remove this line to spread one client's requests over the replicas.
  sessionAffinity: ClientIP
  selector:
    app.kubernetes.io/name: visualgen
  ports:
    - name: http
      port: 8000
      targetPort: http
---
# One replica, for jobs and for Prometheus: http://visualgen-0.visualgen-pods:8000.
apiVersion: v1
kind: Service
metadata:
  name: visualgen-pods
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # a replica that drains or loads still answers for its jobs
  selector:
    app.kubernetes.io/name: visualgen
  ports:
    - name: http
      port: 8000
      targetPort: http
---
# When nodes are drained, the replicas go one at a time.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: visualgen
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow  # one that cannot start must not hold up its node
  selector:
    matchLabels:
      app.kubernetes.io/name: visualgen
