{{- $ports := include "triq.ports" . | fromYamlArray }}
{{- range $protocol, $listener := .Values.listeners }}
{{- if or $listener.enabled (eq $protocol "http") }}
---
apiVersion: v1
kind: Service
metadata: {{- include "triq.metadata" (list $ (printf "-%s" $protocol)) | nindent 2 }}
  {{- with $listener.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with omit $listener.service "annotations" }}{{ toYaml . | nindent 2 }}{{ end }}
  selector: {{- include "triq.selector" $ | nindent 4 }}
  ports:
    {{- range $ports }}
    {{- if eq .protocol $protocol }}
    - { name: {{ .name }}, port: {{ .port }}, targetPort: {{ .name }} }
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
---
# Every pod, ready or not, for Prometheus.
apiVersion: v1
kind: Service
metadata: {{- include "triq.metadata" (list . "-nodes" (dict "app.kubernetes.io/component" "nodes")) | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "triq.selector" . | nindent 4 }}
  ports:
    {{- range $ports }}
    {{- if eq .name (include "triq.httpPort" $) }}
    - { name: {{ .name }}, port: {{ .port }}, targetPort: {{ .name }} }
    {{- end }}
    {{- end }}
