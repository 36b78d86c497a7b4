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
