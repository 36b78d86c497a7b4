{{- if not .Values.bench.name }}
{{- $digests := dict }}
{{- range $name, $content := .Values.files }}{{ $_ := set $digests $name (sha256sum $content) }}{{ end }}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ .Release.Name }}
spec:
  suspend: {{ .Values.suspend }}
  # A second cluster beside this one would want the same signing key, disks and tables.
  upgradeStrategy: {type: None}
  serveConfigV2: |
    proxy_location: Disabled  # The ingresses listen on port 8000 themselves.
    applications:
      - name: memplane
        route_prefix: null
        import_path: memplane.cluster.launch.serve_app:build
        args:
          folder: /var/lib/memplane/files
          files: {{ toJson $digests }}
          workers: {{ int .Values.worker.min }}
          cores: {{ int .Values.worker.cpu }}
          gpus: {{ int .Values.worker.gpus }}
          config: {{ include "memplane.config" . }}
  rayClusterConfig:
    {{- include "memplane.cluster" . | nindent 4 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-files
data:
  memplane.yaml: {{ include "memplane.config" . | toJson }}  # For `memplane doctor`.
  {{- range $name, $content := .Values.files }}
  {{ toJson $name }}: {{ toJson $content }}
  {{- end }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ .Release.Name }}-state
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: {{ .Values.head.state.size }}}
  {{- with .Values.head.state.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- range $kind, $count := dict "head" 1 "worker" (max (sub .Values.worker.min 1) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ $kind }}
spec:
  minAvailable: {{ $count }}  # A RayCluster has no scale from which Kubernetes could work out maxUnavailable.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      ray.io/node-type: {{ $kind }}
      {{- include "memplane.selector" $ | nindent 6 }}
{{- end }}
{{- end }}
