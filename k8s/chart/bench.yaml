# A benchmark on a cluster of its own, which ends with it. Give this after any other profile.
secret: ""
bench: {name: replay}
worker:
  min: 2
  max: 2
  disk: {capacity: null}
