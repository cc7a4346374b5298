{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "triq.metadata" (list . "") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "triq.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- range include "triq.ports" . | fromYamlArray }}
    - ports: [{ port: {{ .port }} }]
      {{- with ternary $.Values.networkPolicy.http $.Values.networkPolicy.clients (eq .protocol "http") }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
    {{- if eq .Values.store "foundationdb" }}
    - ports: [{ port: 7883 }]
      from:
        - podSelector:
            matchLabels: {{- include "triq.selector" . | nindent 14 }}
    {{- end }}
{{- end }}
