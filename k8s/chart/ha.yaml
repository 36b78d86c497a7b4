# Serving goes on while the head or an ingress is down. Give this after gpu.yaml, and set head.redis.address.
# The head leaves the Service. A worker is in it while it has an ingress, or a replica that forwards to one.
config:
  http: {replicas: 2, placement: any}
  workers: 2

head:
  redis: {required: true}
