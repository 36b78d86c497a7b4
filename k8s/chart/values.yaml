# The small CPU profile. Lay gpu.yaml over it for GPUs, ha.yaml for high availability, and bench.yaml for a benchmark.
# docs/guides/kubernetes.md installs the chart, and docs/topics/kubernetes.md says how to size it.
image:
  repository: memplane  # Where you pushed the image of k8s/Dockerfile.
  tag: ""  # By default, the chart's appVersion.
  pullSecrets: []  # For a private registry, such as [{name: registry}].

# A Secret of yours. Each of its keys becomes a variable in every pod, for ${NAME} below; HF_TOKEN goes there too.
# The RayService holds only one SHA-256 of the whole Secret. An upgrade waits up to three minutes for a changed Secret
# to reach the pods.
secret: memplane
# More variables for every pod. They can be read in the RayService. A key of the Secret overrides the same name here.
env: {}
serviceAccount: ""  # Of every pod, such as one with a role for the shared tier's bucket.

# What memplane.yaml would hold. The chart sets http.host, http.port, state_dir, pool.dram, pool.disks and pool.shared.
# It can be read in the RayService, so write each secret as ${NAME}.
# Helm reads every number as a float, so write an id of more than 15 digits in quotes.
config:
  database: ${DATABASE_URL}  # null keeps SQLite on the head's volume.
  models:
    - name: HuggingFaceTB/SmolLM2-360M-Instruct
      alias: default
      replicas: 2  # Or {min: 2, max: 4}, or by role: {prefill: 1, decode: {min: 2, max: 4}}.
      engine_args: {dtype: float32, max_model_len: 4096, kv_cache_memory_bytes: 512M, tool_call_parser: hermes}
  # tenants: by default, one called `default`, with the keys ${APP_KEY} (use) and ${ADMIN_KEY} (every role).
  # tenants.NAME.tokens_per_minute limits a tenant, and http.otlp_endpoint names an OpenTelemetry collector.
  # tools: a server that is started by `command` runs in every pod, in a read-only folder. Build its program into your
  # image, or reach it by `url`. A server that is away fails only the calls to it. Run `memplane doctor` once it is back,
  # since its calls go on failing if the policy names a tool that it does not offer.

# By name: the policy, and whatever else the configuration refers to. Its relative paths start among these.
# For example, set config.policy to policy.cedar, and give Helm: --set-file 'files.policy\.cedar=policy.cedar'
files: {}

# Ends every pod, and keeps the head's volume. Needed for any change to the pods: to `image`, `env`, `head` or `worker`, say.
suspend: false

# The pod of Ray's head. It runs no replica and needs no GPU. Without ha.yaml, it also runs the ingresses.
head:
  cpu: 2  # Cores, as both request and limit.
  memory: 8Gi  # 3Gi, 2Gi for each of config.http.replicas, and 2Gi for one more during an upgrade.
  # The claim RELEASE-state, which `helm uninstall` keeps. It has the signing key, and SQLite if config.database is null.
  state: {size: 10Gi, storageClass: null}
  redis:
    # HOST:PORT. With one, the engines and the pool outlive the head. Without, KubeRay starts the workers again too.
    address: ""
    passwordKey: ""  # The key of the Secret that holds Redis's password.
    outageSeconds: 3600  # How long workers go on without a head.
    required: false  # Refuses a release with no address.
  nodeSelector: {}  # The pod's own field.
  tolerations: []  # The pod's own field.

# The pods that run the replicas. Each has its own part of the KV pool.
worker:
  min: 2  # How many pods there are at least.
  max: 2  # Above `min`, Ray's autoscaler adds a pod when a replica fits on none.
  cpu: 2  # Cores, as both request and limit.
  memory: 8Gi  # `dram`, 2Gi for Ray, and 4Gi for each replica. On CPUs, add each replica's weights and cache.
  gpus: 0  # Of each pod, and no fewer than one replica needs.
  dram: 1Gi  # The pool's memory in each pod. The chart sizes Ray's object store and /dev/shm from it.
  disk:
    capacity: 8Gi  # The pool's disk in each pod, or null for none. Its index takes some memory for each chunk.
    # A folder of uid 1000 on each machine. Its KV outlives the pod, so an erasure waits until that pod returns or you
    # write its node off. Without one, the disk is an emptyDir, and no erasure waits for it.
    hostPath: ""
  rdma: {}  # The device plugin's resources, such as {rdma/hca: 1}. Without any, KV crosses nodes over TCP.
  # How long a pod has to end. Allow for a replica's start on another node, 120 s for an ingress's open streams, and a
  # fifth of the whole for writing `dram` to disk. With no other node to go to, its replicas stop in time all the same.
  drainSeconds: 300
  annotations: {}  # Of each pod, such as k8s.v1.cni.cncf.io/networks for a second network.
  nodeSelector: {}  # The pod's own field.
  tolerations: []  # The pod's own field.

# The tier under the workers' disks, from which a new worker or a new cluster starts warm. Give `url` or `claim`.
shared:
  url: ""  # s3://BUCKET/PREFIX. The Secret gives AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or `serviceAccount` a role.
  endpoint: ""  # For a store other than Amazon's, such as http://minio:9000.
  region: ""  # The bucket's, such as eu-west-1.
  claim: ""  # A ReadWriteMany claim of yours, which uid 1000 can write.
  capacity: null  # The most that the tier may hold, such as 10Ti. It is required with `url` or `claim`.

# A claim that every pod can write, for downloaded models. Without one, each pod fetches its own.
modelsClaim: ""

# It admits the release's own pods, `clients` and `operator`. Ray's own ports also ask for a token that KubeRay makes.
networkPolicy:
  enabled: true  # Keep it: whoever can reach a worker's other ports can read its KV.
  clients: []  # Peers that may reach port 8000. By default, the pods of this namespace.
  operator:  # Peers that are KubeRay's operator. They may reach ports 8265 and 8000.
    - namespaceSelector: {}
      podSelector: {matchLabels: {app.kubernetes.io/component: kuberay-operator}}

bench:
  # With one, the release is a RayJob that runs `memplane bench NAME`: replay, reuse, routing or transfer.
  # `replay` starts a default model on every worker. `reuse` and `routing` choose theirs by the head's hardware.
  name: ""
  args: []  # That command's options, such as [--rounds, 3].
  dataClaim: ""  # A claim that holds the public traces of docs/benchmarks.md. All but `transfer` read them.
