{{- $name := include "triq.name" . }}
{{- if .Values.serviceMonitor.enabled }}
{{- if and .Values.tls.only (not .Values.serviceMonitor.tlsConfig) }}
{{- fail "tls.only needs serviceMonitor.tlsConfig, since Prometheus dials pods by address and the certificate does not name them" }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "triq.metadata" (list . "" .Values.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "triq.selector" . | nindent 6 }}
      app.kubernetes.io/component: nodes
  endpoints:
    - port: {{ include "triq.httpPort" . }}
      scheme: {{ ternary "https" "http" .Values.tls.only }}
      interval: {{ .Values.serviceMonitor.interval }}
      basicAuth:
        {{- range list "username" "password" }}
        {{ . }}: { name: {{ include "triq.secretName" (list $ "monitor") | quote }}, key: {{ . }} }
        {{- end }}
      relabelings:
        - { action: replace, targetLabel: job, replacement: {{ $name | quote }} }
      {{- with .Values.serviceMonitor.tlsConfig }}
      tlsConfig: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "triq.metadata" (list . "" .Values.prometheusRule.labels) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace `job="triq"` (printf "namespace=%q, job=%q" .Release.Namespace $name) | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if .Values.grafanaDashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "triq.metadata" (list . "-dashboard" .Values.grafanaDashboard.labels) | nindent 2 }}
data:
  triq.json: | {{- .Files.Get "files/grafana-dashboard.json" | nindent 4 }}
{{- end }}
