{{- if not .Values.bench.name }}
{{- $digests := dict }}
{{- range $name, $content := .Values.files }}{{ $_ := set $digests $name (sha256sum $content) }}{{ end }}
{{- /* KubeRay leaves running pods as they are, while the configuration would count on their new sizes and volumes. */}}
{{- $pods := include "memplane.cluster" . | fromYaml | toJson | sha256sum }}
{{- with lookup "ray.io/v1" "RayService" .Release.Namespace .Release.Name }}
{{- if not (or $.Values.suspend .spec.suspend (eq $pods (dig "annotations" "memplane/pods" "" .metadata))) }}
{{- fail "This upgrade changes the pods. Run it with --set suspend=true and, once they are gone, with --set suspend=false." }}
{{- end }}
{{- if and $.Values.secret (not $.Values.suspend) }}{{ include "memplane.checkRemovedKeys" $ }}{{ end }}
{{- end }}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ quote .Release.Name }}
  annotations: {memplane/pods: {{ quote $pods }}}
spec:
  suspend: {{ .Values.suspend }}
  # A second cluster beside this one would want the same signing key, disks and tables.
  upgradeStrategy: {type: None}
  {{- if include "memplane.isSpread" . }}
  excludeHeadPodFromServeSvc: true
  {{- end }}
  serveConfigV2: |
    proxy_location: Disabled  # The ingresses listen on port 8000 themselves.
    applications:
      - name: memplane
        route_prefix: null
        import_path: memplane.cluster.launch.serve_app:build
        args:
          folder: /var/lib/memplane/files
          files: {{ toJson $digests }}
          secret: {{ include "memplane.secretDigest" . | quote }}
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
{{- range $kind, $count := dict "head" (ternary 0 1 (and (not (empty .Values.head.redis.address)) (eq (include "memplane.isSpread" .) "true"))) "worker" (max (sub .Values.worker.min 1) 1) }}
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
