{{- if eq .Values.store "foundationdb" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "triq.metadata" (list . "") | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ ternary 3 (int .Values.replicas) (kindIs "invalid" .Values.replicas) }}
  {{- end }}
  minReadySeconds: 5
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: {{- include "triq.selector" . | nindent 6 }}
  template: {{- include "triq.pod" . | nindent 4 }}
{{- end }}
