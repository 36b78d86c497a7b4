# One worker on each GPU machine, with RDMA and local NVMe.
config:
  http: {replicas: 2}
  workers: 2
  models:
    - name: Qwen/Qwen3-4B-Instruct-2507
      alias: default
      replicas: {min: 2, max: 8}
      engine_args: {tool_call_parser: hermes}

head:
  cpu: 8
  memory: 24Gi

worker:
  min: 2
  max: 8
  cpu: 12
  memory: 96Gi
  gpus: 1
  dram: 64Gi
  disk: {capacity: 1Ti, hostPath: /mnt/nvme/memplane}  # Without NVMe, `hostPath: ""` takes an emptyDir.
  # Without RDMA, `rdma: null` takes TCP. If your device plugin has another name: {rdma/hca: null, NAME: 1}.
  # The runtime must allow locked memory itself, since the pod's IPC_LOCK has no effect for a user other than root.
  rdma: {rdma/hca: 1}
  drainSeconds: 900
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
