{{- if .Values.networkPolicy.enabled }}
# NIXL has no authentication, and takes any free port. So nothing reaches these pods but what is named here.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ quote .Release.Name }}
spec:
  podSelector:
    matchLabels:
      {{- include "memplane.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "memplane.selector" . | nindent 14 }}
    - from: {{ toJson .Values.networkPolicy.operator }}
      ports: [{port: 8265}, {port: 8000}]
    - from: {{ toJson (.Values.networkPolicy.clients | default (list (dict "podSelector" dict))) }}
      ports: [{port: 8000}]
{{- end }}
