# Nodes that start with an empty disk. They serve history from the archive, and follow a writer for the head.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: weir-reader
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: weir, app.kubernetes.io/component: reader }
  template:
    metadata:
      labels: { app.kubernetes.io/name: weir, app.kubernetes.io/component: reader }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: weir, app.kubernetes.io/component: reader }
      containers:
        - name: weir
          image: weir:0.1.0
          args: [--plaintext, --archive, "${ARCHIVE}", --config, /etc/weir/reader.toml]
          envFrom:
            - configMapRef: { name: weir }
          env:
            - { name: WEIR_READ_TOKEN, valueFrom: { secretKeyRef: { name: weir, key: WEIR_READ_TOKEN } } }
            - { name: AWS_ACCESS_KEY_ID, valueFrom: { secretKeyRef: { name: weir, key: AWS_ACCESS_KEY_ID } } }
            - { name: AWS_SECRET_ACCESS_KEY, valueFrom: { secretKeyRef: { name: weir, key: AWS_SECRET_ACCESS_KEY } } }
          ports:
            - { name: grpc, containerPort: 7171 }
            - { name: http, containerPort: 7172 }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /var/lib/weir }
            - { name: graphs, mountPath: /etc/weir, readOnly: true }
      volumes:
        - { name: graphs, configMap: { name: weir-graphs } }
        - { name: data, emptyDir: { sizeLimit: 20Gi } }
---
# Where clients connect.
apiVersion: v1
kind: Service
metadata:
  name: weir
spec:
  selector: { app.kubernetes.io/name: weir, app.kubernetes.io/component: reader }
  ports:
    - { name: grpc, port: 7171, appProtocol: kubernetes.io/h2c }
    - { name: http, port: 7172 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: weir-reader
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: weir, app.kubernetes.io/component: reader }
