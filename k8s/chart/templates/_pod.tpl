{{- define "memplane.securityContext" -}}
runAsNonRoot: true
allowPrivilegeEscalation: false
capabilities:
  drop: [ALL]
  {{- if . }}
  add: [IPC_LOCK]
  {{- end }}
{{- end }}

{{- define "memplane.podSecurity" -}}
securityContext:
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "memplane.env" -}}
{{- $env := dict "HF_HOME" "/var/lib/memplane/models" "RAY_automatic_object_spilling_enabled" "false" "RAY_worker_niceness" "0" "RAY_plasma_store_usage_trigger_gc_threshold" "2" "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS" "10000" -}}
{{- /* Nothing reports home, follows a redirect out of the allowed hosts, or keeps a response. */ -}}
{{- $env = merge $env (dict "RAY_USAGE_STATS_ENABLED" "0" "RAY_USAGE_STATS_REPORT_URL" "disabled" "VLLM_NO_USAGE_STATS" "1" "DO_NOT_TRACK" "1" "HF_HUB_DISABLE_TELEMETRY" "1" "RAY_SERVE_CONTROL_LOOP_INTERVAL_S" "1") -}}
{{- $env = merge $env (dict "VLLM_MEDIA_URL_ALLOW_REDIRECTS" "0" "VLLM_ENABLE_RESPONSES_API_STORE" "0" "VLLM_HOST_IP" "127.0.0.1" "GLOO_SOCKET_IFNAME" "lo") -}}
{{- if .Values.bench.name -}}
{{- $env = merge $env (dict "MEMPLANE_BENCH_DATA" "/var/lib/memplane/data") -}}
{{- else -}}
{{- $env = merge $env (dict "RAY_SERVE_THROUGHPUT_OPTIMIZED" "1" "RAY_SERVE_ENABLE_DIRECT_INGRESS" "0") -}}
{{- /* Serve would give a deployment up after three failed starts. */ -}}
{{- $env = merge $env (dict "RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT" "1000000") -}}
{{- if .Values.secret }}{{ $env = merge $env (dict "MEMPLANE_SECRET_FOLDER" "/var/lib/memplane/secret") }}{{ end -}}
{{- end -}}
{{- range $name, $value := mergeOverwrite $env (.Values.env | default dict) }}
- {name: {{ toJson $name }}, value: {{ include "memplane.text" $value | replace "$(" "$$(" | toJson }}}
{{- end -}}
{{- end }}

{{/* Takes the chart's scope as `root`, and `isHead`. */}}
{{- define "memplane.pod" -}}
{{- $values := .root.Values -}}
{{- $worker := not .isHead -}}
{{- $own := ternary $values.head $values.worker .isHead -}}
{{- $serves := not $values.bench.name -}}
{{- /* Under --reuse-values, a release lacks the values that the chart has gained since its install. */ -}}
{{- $sharedClaim := ($values.shared).claim -}}
{{- $outageSeconds := int ($values.head.redis.outageSeconds | default 3600) -}}
{{- $disk := and $worker $own.disk.capacity -}}
{{- $resources := dict "cpu" $own.cpu "memory" $own.memory -}}
{{- if $worker }}{{ $resources = merge $resources ($own.rdma | default dict) }}{{ end -}}
{{- if $own.gpus }}{{ $_ := set $resources "nvidia.com/gpu" $own.gpus }}{{ end -}}
{{- $drainSeconds := int ($own.drainSeconds | default 120) -}}
metadata:
  labels:
    {{- include "memplane.selector" .root | nindent 4 }}
  {{- with $own.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- include "memplane.podSecurity" .root | nindent 2 }}
  # The autoscaler, in the head's pod, is the only one to call Kubernetes.
  automountServiceAccountToken: {{ and .isHead (gt (int $values.worker.max) (int $values.worker.min)) }}
  {{- with $values.serviceAccount }}
  serviceAccountName: {{ quote . }}
  {{- end }}
  enableServiceLinks: false
  terminationGracePeriodSeconds: {{ add $drainSeconds 30 }}
  nodeSelector: {{ toJson ($own.nodeSelector | default dict) }}
  tolerations: {{ toJson ($own.tolerations | default list) }}
  {{- if and $worker (include "memplane.isSpread" .root) }}
  topologySpreadConstraints:
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels:
          ray.io/node-type: worker
          {{- include "memplane.selector" .root | nindent 10 }}
  {{- end }}
  {{- if and $disk $own.disk.hostPath }}
  affinity:
    podAntiAffinity:  # A disk's folder takes one shard.
      requiredDuringSchedulingIgnoredDuringExecution:
        - topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels:
              ray.io/node-type: worker
              {{- include "memplane.selector" .root | nindent 14 }}
  {{- end }}
  containers:
    - name: ray
      image: {{ include "memplane.image" .root }}
      securityContext:
        {{- include "memplane.securityContext" $own.rdma | nindent 8 }}
      resources: {requests: {{ toJson $resources }}, limits: {{ toJson $resources }}}
      env:
        - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
        {{- if not $own.gpus }}
        - {name: CUDA_VISIBLE_DEVICES, value: ""}  # Its machine may have GPUs that are not this pod's.
        {{- end }}
        {{- if and $worker $values.head.redis.address }}
        - {name: RAY_gcs_rpc_server_reconnect_timeout_s, value: "{{ $outageSeconds }}"}
        {{- end }}
        {{- include "memplane.env" .root | trim | nindent 8 }}
      {{- with $values.secret }}
      envFrom:
        - secretRef: {name: {{ quote . }}}
      {{- end }}
      ports:
        - {name: serve, containerPort: 8000}
        {{- if .isHead }}
        - {name: gcs, containerPort: 6379}
        - {name: dashboard, containerPort: 8265}
        {{- end }}
      {{- $alive := toJson (dict "path" "/api/local_raylet_healthz" "port" 52365) }}
      {{- if .isHead }}{{ $alive = toJson (dict "path" "/api/gcs_healthz" "port" 8265) }}{{ end }}
      startupProbe: {httpGet: {{ $alive }}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 60}
      livenessProbe: {httpGet: {{ $alive }}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 12}
      {{- if and $worker $serves }}
      # A pod with an ingress or a replica answers here. One with no ingress forwards to one that has.
      readinessProbe: {httpGet: {path: /-/healthz, port: 8000}, periodSeconds: 3, timeoutSeconds: 3, failureThreshold: 2}
      {{- else }}
      readinessProbe: {httpGet: {{ $alive }}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 6}
      {{- end }}
      {{- if and $serves (or $worker (not (include "memplane.isSpread" .root))) }}
      lifecycle:
        preStop:
          exec:
            command: [/opt/memplane/bin/python, -m, memplane.cluster.launch.drain, "{{ $drainSeconds }}"]
      {{- end }}
      volumeMounts:
        - {name: shared-memory, mountPath: /dev/shm}
        - {name: models, mountPath: /var/lib/memplane/models}
        - {name: state, mountPath: /var/lib/memplane/state}
        {{- if $serves }}
        - {name: files, mountPath: /var/lib/memplane/files, readOnly: true}
        {{- end }}
        {{- if and $serves $values.secret }}
        - {name: secret, mountPath: /var/lib/memplane/secret, readOnly: true}
        {{- end }}
        {{- if $sharedClaim }}
        - {name: shared, mountPath: /var/lib/memplane/shared}
        {{- end }}
        - {name: kv, mountPath: /var/lib/memplane/kv}
        {{- if $values.bench.dataClaim }}
        - {name: data, mountPath: /var/lib/memplane/data, readOnly: true}
        {{- end }}
  volumes:
    - name: shared-memory  # The object store, and a gibibyte for vLLM's own queues.
      emptyDir: {medium: Memory, sizeLimit: "{{ add (ternary 268435456 (include "memplane.storeBytes" .root) .isHead) 1073741824 }}"}
    - name: models
      {{- if $values.modelsClaim }}
      persistentVolumeClaim: {claimName: {{ quote $values.modelsClaim }}}
      {{- else }}
      emptyDir: {}
      {{- end }}
    - name: state  # Only the head has the signing key, or a benchmark's report.
      {{- if .isHead }}
      persistentVolumeClaim: {claimName: {{ .root.Release.Name }}-state}
      {{- else }}
      emptyDir: {}
      {{- end }}
    {{- if $serves }}
    - name: files
      configMap: {name: {{ .root.Release.Name }}-files}
    {{- end }}
    {{- if and $serves $values.secret }}
    - name: secret  # Unlike the variables, it follows a change.
      secret: {secretName: {{ quote $values.secret }}, defaultMode: 0440}
    {{- end }}
    {{- with $sharedClaim }}
    - name: shared
      persistentVolumeClaim: {claimName: {{ quote . }}}
    {{- end }}
    - name: kv
      {{- if and $disk $own.disk.hostPath }}
      hostPath: {path: {{ quote $own.disk.hostPath }}, type: Directory}
      {{- else }}
      emptyDir: {}
      {{- end }}
    {{- with $values.bench.dataClaim }}
    - name: data
      persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}
    {{- end }}
{{- end }}
