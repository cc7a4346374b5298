# embedded: one pod with a volume. foundationdb: interchangeable pods that keep nothing.
# Messages do not follow a change from one to the other.
store: embedded

# By default 1 on the embedded store, which refuses more, and 3 on FoundationDB.
replicas: null

# Built from deploy/Dockerfile.
image:
  repository: triq
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

fullnameOverride: ""

# Kubernetes fixes these at install. docs/deploy.md says how to grow the volume.
embedded:
  size: 10Gi
  # Every confirmation waits for an fsync, so choose a class with a low latency. Empty is the cluster's default.
  storageClass: ""
  # A PersistentVolumeClaim's dataSource, such as a VolumeSnapshot to restore.
  dataSource: {}

foundationdb:
  # A FoundationDBCluster in this namespace. Its operator publishes the cluster file in the ConfigMap <name>-config.
  clusterName: ""
  # Or any ConfigMap that has the cluster file under the key cluster-file.
  configMap: ""

# The first administrator. Its password is generated once, into the Secret <release>-admin, and kept through upgrades.
admin:
  username: admin
  # A Secret with the key password. Needed where templates are rendered without a cluster, as by Argo CD.
  existingSecret: ""

# The read-only user that Prometheus signs in as, with the Secret <release>-monitor.
monitor:
  username: monitor
  # A Secret with the keys username, which must be the one above, and password. Restart the pods when it changes.
  existingSecret: ""

# "[::]" on a cluster with IPv6.
bindAddress: 0.0.0.0

# Each protocol has a Service, <release>-<protocol>. `service` takes annotations, and any field of a Service's spec.
listeners:
  mqtt: { enabled: true, port: 1883, tlsPort: 8883, proxyProtocol: false, service: { type: ClusterIP } }
  websocket: { enabled: true, port: 8083, tlsPort: 8084, proxyProtocol: false, service: { type: ClusterIP } }
  resp: { enabled: true, port: 6379, tlsPort: 6380, proxyProtocol: false, service: { type: ClusterIP } }
  amqp: { enabled: true, port: 5672, tlsPort: 5671, proxyProtocol: false, service: { type: ClusterIP } }
  # The dashboard, the APIs, the metrics and the probes.
  http: { port: 18083, tlsPort: 18084, service: { type: ClusterIP } }

tls:
  # A Secret with tls.crt and tls.key, as cert-manager makes. It opens each tlsPort. A renewal needs no restart.
  secretName: ""
  # Closes the ports without TLS.
  only: false
  # none, optional, or with `only`, required. One signs in the user that its common name names. HTTP does not ask for one,
  # since the probes have none.
  clientCertificates: none
  # A Secret whose ca.crt they are checked against. Whoever that authority signs for can be any user, so do not share it.
  clientCASecret: ""

# The sources of sign-ins and the authorisers of docs/security.md.
signIn:
  # Such as `[{mechanism: jwt, secret: "file:///run/triq/sign-in/jwt"}]`.
  authentication: []
  authorization: {}
  # A Secret whose keys become the files in /run/triq/sign-in. They are read at start-up.
  secretName: ""

# Any setting of docs/configuration.md, such as `mq: {gc_interval: 10m}` or `resp: {keep_acknowledged: true}`.
config: {}

# triq holds publishers back at 70% of the memory limit.
resources:
  requests: { cpu: 500m, memory: 1Gi }
  limits: { memory: 1Gi }

# On FoundationDB, how long a pod goes on serving while Services learn that it is leaving.
preStopSeconds: 5
# How long it then has to hand over its queues and close its clients, which takes 37 s at most.
drainSeconds: 40

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# Pods are spread over the values of each of these labels of nodes. Add topology.kubernetes.io/zone if all nodes have it:
# the scheduler does not spread over nodes that lack one of the labels.
spread:
  topologyKeys: [kubernetes.io/hostname]
  whenUnsatisfiable: ScheduleAnyway

# Only the release's own pods can reach the link between nodes. Each list holds peers as in a NetworkPolicy's `from`, and
# an empty one lets in anyone.
networkPolicy:
  enabled: true
  # MQTT, RESP and AMQP.
  clients: []
  # Remember Prometheus and KEDA.
  http: []

# For FoundationDB only. Each pod that comes or goes moves its share of the queues, so it scales down slowly.
# The upgrade that turns it on leaves one pod until the autoscaler first acts.
autoscaling:
  enabled: false
  minReplicas: 3
  maxReplicas: 9
  targetCPUUtilizationPercentage: 70

# These two need the Prometheus operator. `labels` are for its selectors.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 30s
  # Needed with tls.only, such as {serverName: triq.example.com, ca: {secret: {name: triq-tls, key: ca.crt}}}.
  tlsConfig: {}

prometheusRule:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's sidecar to find.
grafanaDashboard:
  enabled: false
  labels: { grafana_dashboard: "1" }

# With the containers' own, this meets the restricted Pod Security level. On OpenShift, set the three ids to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }

podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""

# Such as TRIQ_LOG, or FDB_TLS_CERTIFICATE_FILE with the volume that holds it.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
