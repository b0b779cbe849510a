image:
  # Build it from ops/Dockerfile and push it to your registry.
  repository: histvault
  tag: ""
  pullPolicy: IfNotPresent
  # The names of Secrets for a private registry.
  pullSecrets: []

# "kafka" runs a producer and consumers. "cronjob" runs `histvault archive` and needs no Kafka.
mode: kafka

temporal:
  address: temporal-frontend:7233

# The keys of docs/configuration.md. `store` and `catalog` are required, and so is
# `kafka_brokers` in the mode "kafka". Nothing secret belongs here.
settings:
  store: ""
  catalog: ""
  kafka_brokers: []
  kafka_topic: histvault-closed
  kafka_group: histvault
  all_namespaces: true
  # The archive remembers its rules, so an empty list is what removes them.
  rules: []

# Secrets whose keys become variables: AWS_SECRET_ACCESS_KEY, TEMPORAL_API_KEY,
# HISTVAULT_OPENSEARCH_PASSWORD, HISTVAULT_KAFKA_PASSWORD, HISTVAULT_TOKENS and so on.
envFromSecrets: []
# Secrets mounted at /secrets/<name>/, for certificates.
fileSecrets: []
# Other variables, such as AWS_ENDPOINT_URL.
env: {}

serviceAccount:
  annotations: {}
# For every pod. Azure's workload identity needs the label azure.workload.identity/use: "true".
podLabels: {}
podAnnotations: {}

resources:
  requests: {cpu: 250m, memory: 400Mi}
  limits: {memory: 1536Mi}

consumer:
  replicas: 2
  keda:
    enabled: false
    minReplicas: 1
    # More consumers than partitions would idle.
    maxReplicas: 12
    lagThreshold: 2000
    # A TriggerAuthentication, where Kafka needs TLS or SASL.
    authenticationRef: ""

server:
  # It listens beyond loopback, so it needs HISTVAULT_TOKENS or the OIDC settings.
  enabled: false
  replicas: 1

schedules:
  # These three run in the mode "cronjob" only; a producer does their work by itself.
  archive: "*/5 * * * *"
  compact: "20 * * * *"
  # It fails while there is a gap, damage or a store that is away, which is what raises an alert.
  status: "*/30 * * * *"
  verify: "40 3 * * *"
  # Deletes nothing unless a rule has `keep`.
  expire: "10 4 * * *"
  export: "0 * * * *"
# Seconds until a job is ended as failed, so that one that hangs does not block the later ones.
# All but verify go on where they stopped.
deadlines:
  archive: 3600
  compact: 10800
  status: 600
  verify: 79200
  expire: 79200
  export: 10800
expire:
  # The id of the rules whose effect you have seen, as the failed job or `histvault expire --dry-run`
  # prints it. Under any other rules the job deletes nothing, and fails.
  acceptRules: ""
verify:
  sample: 15%
export:
  # Where to keep Parquet tables, such as s3://lake/temporal. Empty means no export.
  url: ""
copy:
  # Where to keep a second, independent archive, such as s3://archive-copy. Empty means no copy.
  url: ""

monitoring:
  # A PodMonitor and PrometheusRules, for the Prometheus Operator. The alerts on jobs, which are
  # the only ones in the mode "cronjob", need kube-state-metrics.
  enabled: false
  labels: {}
  # In the mode "cronjob": how long without a successful archive job raises an alert.
  archiveLateSeconds: 1800
