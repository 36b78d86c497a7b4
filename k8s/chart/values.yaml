# The small CPU profile. Lay gpu.yaml over it for GPUs, and bench.yaml for a benchmark.
image:
  repository: memplane
  tag: ""  # By default, the chart's appVersion.
  pullSecrets: []

# A Secret of yours. Each of its keys becomes a variable in every pod, for ${NAME} below; HF_TOKEN goes there too.
secret: memplane
env: {}

# What memplane.yaml would hold. The chart sets http.host, http.port, state_dir, pool.dram and pool.disks.
config:
  database: ${DATABASE_URL}  # null keeps SQLite on the head's volume.
  models:
    - name: HuggingFaceTB/SmolLM2-360M-Instruct
      alias: default
      replicas: 2
      engine_args: {dtype: float32, max_model_len: 4096, kv_cache_memory_bytes: 512M, tool_call_parser: hermes}
  # tenants: by default, one called `default`, with the keys ${APP_KEY} (use) and ${ADMIN_KEY} (every role).

# By name: the policy, and whatever else the configuration refers to. Its relative paths start among these.
files: {}

# Ends every pod, and keeps the head's volume. A change outside `config` and `files` takes effect on resuming.
suspend: false

head:
  cpu: 2
  memory: 8Gi
  state: {size: 10Gi, storageClass: null}
  # With an address, the cluster outlives its head. `passwordKey` is a key of the Secret.
  redis: {address: "", passwordKey: ""}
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
