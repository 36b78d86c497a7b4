# The small CPU profile. Lay gpu.yaml over it for GPUs, ha.yaml for high availability, and bench.yaml for a benchmark.
image:
  repository: memplane
  tag: ""  # By default, the chart's appVersion.
  pullSecrets: []

# A Secret of yours. Each of its keys becomes a variable in every pod, for ${NAME} below; HF_TOKEN goes there too.
secret: memplane
env: {}
serviceAccount: ""  # Of every pod, such as one with a role for the shared tier's bucket.

# What memplane.yaml would hold. The chart sets http.host, http.port, state_dir, pool.dram, pool.disks and pool.shared.
config:
  database: ${DATABASE_URL}  # null keeps SQLite on the head's volume.
  models:
    - name: HuggingFaceTB/SmolLM2-360M-Instruct
      alias: default
      replicas: 2  # Or {min: 2, max: 4}, or by role: {prefill: 1, decode: {min: 2, max: 4}}.
      engine_args: {dtype: float32, max_model_len: 4096, kv_cache_memory_bytes: 512M, tool_call_parser: hermes}
  # tenants: by default, one called `default`, with the keys ${APP_KEY} (use) and ${ADMIN_KEY} (every role).
  # tenants.NAME.tokens_per_minute limits a tenant, and http.otlp_endpoint names an OpenTelemetry collector.

# By name: the policy, and whatever else the configuration refers to. Its relative paths start among these.
files: {}

# Ends every pod, and keeps the head's volume. Needed for any change to the pods: to `image`, `env`, `head` or `worker`, say.
suspend: false

head:
  cpu: 2
  memory: 8Gi
  state: {size: 10Gi, storageClass: null}
  redis:
    address: ""  # HOST:PORT. With one, the cluster outlives its head.
    passwordKey: ""  # A key of the Secret.
    outageSeconds: 3600  # How long workers go on without a head.
    required: false  # Refuses a release with no address.
  nodeSelector: {}
  tolerations: []

worker:
  min: 2
  max: 2  # Above `min`, Ray's autoscaler runs.
  cpu: 2
  memory: 8Gi  # With `dram`.
  gpus: 0
  dram: 1Gi
  disk:
    capacity: 8Gi  # null for no disk.
    hostPath: ""  # A folder of uid 1000 on each machine, which outlives the pod. Without one, an emptyDir.
  rdma: {}  # The device plugin's resources, such as {rdma/hca: 1}.
  drainSeconds: 300
  annotations: {}
  nodeSelector: {}
  tolerations: []

# The tier under the workers' disks, from which a new worker or a new cluster starts warm. Give `url` or `claim`.
shared:
  url: ""  # s3://BUCKET/PREFIX. The Secret gives AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
  endpoint: ""  # For a store other than Amazon's, such as http://minio:9000.
  region: ""
  claim: ""  # A ReadWriteMany claim of yours.
  capacity: null  # Such as 10Ti.

# A claim that every pod can write, for downloaded models. Without one, each pod fetches its own.
modelsClaim: ""

networkPolicy:
  enabled: true
  clients: []  # Peers that may reach port 8000. By default, the pods of this namespace.
  operator:
    - namespaceSelector: {}
      podSelector: {matchLabels: {app.kubernetes.io/component: kuberay-operator}}

bench:
  name: ""  # With one, the release is a RayJob that runs `memplane bench NAME`.
  args: []
  dataClaim: ""  # Holds the public traces.
