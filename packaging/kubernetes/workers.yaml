# Workers keep nothing, and may be stopped at any time. Scale them up for a backfill.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: weir-worker
spec:
  replicas: 3
  selector:
    matchLabels: { app.kubernetes.io/name: weir, app.kubernetes.io/component: worker }
  template:
    metadata:
      labels: { app.kubernetes.io/name: weir, app.kubernetes.io/component: worker }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: weir
          image: weir:0.1.0
          command: [weir, worker, --queue, "${QUEUE}", --jobs, "2"]
          envFrom:
            - configMapRef: { name: weir }
          env:
            - { name: RPC_URL, valueFrom: { secretKeyRef: { name: weir, key: RPC_URL } } }
            - { name: AWS_ACCESS_KEY_ID, valueFrom: { secretKeyRef: { name: weir, key: AWS_ACCESS_KEY_ID } } }
            - { name: AWS_SECRET_ACCESS_KEY, valueFrom: { secretKeyRef: { name: weir, key: AWS_SECRET_ACCESS_KEY } } }
          resources:
            requests: { cpu: "2", memory: 1Gi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
