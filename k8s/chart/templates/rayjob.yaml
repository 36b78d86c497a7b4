{{- if .Values.bench.name }}
{{- $words := list "memplane" "bench" .Values.bench.name "--address" "auto" "--json" (printf "/var/lib/memplane/state/%s.json" .Values.bench.name) }}
{{- range .Values.bench.args }}{{ $words = append $words (include "memplane.text" . | replace "'" "'\\''" | squote) }}{{ end }}
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: {{ quote .Release.Name }}
spec:
  entrypoint: {{ join " " $words | toJson }}
  shutdownAfterJobFinishes: true
  activeDeadlineSeconds: 7200
  submitterPodTemplate:
    metadata:
      labels:
        {{- include "memplane.selector" . | nindent 8 }}
    spec:
      {{- include "memplane.podSecurity" . | nindent 6 }}
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: submitter
          image: {{ include "memplane.image" . }}
          securityContext:
            {{- include "memplane.securityContext" nil | nindent 12 }}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 1Gi}
  rayClusterSpec:
    {{- include "memplane.cluster" . | nindent 4 }}
{{- end }}
