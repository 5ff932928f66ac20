# The relay as a sidecar of an application, for Kubernetes 1.29 or later. One pod's relay is active, and the rest stand by.
# Untried: it fits Kubernetes' schemas, and no cluster has run it.
#
# Replace the images `outbox` (see Dockerfile) and `shop`, and create a Secret named `outbox` with these keys:
#   owner-url   the database URL of the role that owns the schema
#   relay-url   that of the relay's role (see `outbox grants`)
#   kafka       the [kafka] secrets as JSON, such as {"sasl.username": "relay", "sasl.password": "..."}
# Let the Job finish before the Deployment rolls out: the relay exits if the schema is older than it needs.
apiVersion: v1
kind: ConfigMap
metadata:
  name: outbox
  labels: {app: shop}
data:
  outbox.toml: |
    bootstrap_servers = ["kafka-1:9093", "kafka-2:9093", "kafka-3:9093"]
    log_format = "json"
    metrics_port = 9464
    metrics_host = "0.0.0.0"  # the kubelet probes the pod's address

    [kafka]
    "security.protocol" = "SASL_SSL"
    "sasl.mechanism" = "SCRAM-SHA-512"
---
apiVersion: batch/v1
kind: Job
metadata:
  name: outbox-migrate
  labels: {app: shop}
spec:
  backoffLimit: 3
  ttlSecondsAfterFinished: 600
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: migrate
          image: outbox:0.2.0.dev0
          args: [migrate]
          env:
            - name: OUTBOX_DATABASE_URL
              valueFrom: {secretKeyRef: {name: outbox, key: owner-url}}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
  labels: {app: shop}
spec:
  replicas: 2
  selector:
    matchLabels: {app: shop}
  template:
    metadata:
      labels: {app: shop}
    spec:
      terminationGracePeriodSeconds: 45  # the application's time to stop, and then 15 s for the relay
      initContainers:
        - name: relay
          image: outbox:0.2.0.dev0
          args: [relay]
          restartPolicy: Always  # a sidecar, which stops after the application
          env:
            - name: OUTBOX_DATABASE_URL
              valueFrom: {secretKeyRef: {name: outbox, key: relay-url}}
            - name: OUTBOX_KAFKA
              valueFrom: {secretKeyRef: {name: outbox, key: kafka}}
          ports:
            - {name: metrics, containerPort: 9464}
          # No readiness probe: an outage of Kafka would then take the application out of service.
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            initialDelaySeconds: 10
            periodSeconds: 20
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 192Mi}
            limits: {memory: 512Mi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: outbox, mountPath: /etc/outbox, readOnly: true}
      containers:
        - name: shop
          image: shop:1.0.0
      volumes:
        - name: outbox
          configMap: {name: outbox}
