{{- define "memplane.cluster" -}}
{{- include "memplane.check" . -}}
{{- $worker := .Values.worker -}}
rayVersion: 2.61.0
authOptions: {mode: token}
{{- if gt (int $worker.max) (int $worker.min) }}
enableInTreeAutoscaling: true
autoscalerOptions:
  version: v2
  idleTimeoutSeconds: 300
  securityContext:
    {{- include "memplane.securityContext" nil | nindent 4 }}
{{- end }}
{{- if and .Values.head.redis.address (not .Values.bench.name) }}
gcsFaultToleranceOptions:
  redisAddress: {{ quote .Values.head.redis.address }}
  {{- with .Values.head.redis.passwordKey }}
  redisPassword:
    valueFrom:
      secretKeyRef: {name: {{ quote $.Values.secret }}, key: {{ quote . }}}
  {{- end }}
{{- end }}
headGroupSpec:
  labels: {memplane/node: head}
  rayStartParams: {num-cpus: "0", num-gpus: "0", object-store-memory: "268435456", disable-usage-stats: "true"}
  template:
    {{- include "memplane.pod" (dict "root" . "isHead" true) | nindent 4 }}
workerGroupSpecs:
  - groupName: engines
    replicas: {{ int $worker.min }}
    minReplicas: {{ int $worker.min }}
    maxReplicas: {{ int $worker.max }}
    rayStartParams:
      num-cpus: "{{ int $worker.cpu }}"
      num-gpus: "{{ int $worker.gpus }}"
      object-store-memory: "{{ include "memplane.storeBytes" . }}"
    template:
      {{- include "memplane.pod" (dict "root" . "isHead" false) | nindent 6 }}
{{- end }}
