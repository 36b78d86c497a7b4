# Serving goes on while the head or an ingress is down. Give this after gpu.yaml, and set head.redis.address.
config:
  http: {replicas: 2, placement: any}
  workers: 2

head:
  redis: {required: true}
