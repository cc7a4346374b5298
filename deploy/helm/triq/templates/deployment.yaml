{{- if eq .Values.store "foundationdb" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "triq.metadata" (list . "") | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ ternary 3 (int .Values.replicas) (kindIs "invalid" .Values.replicas) }}
  {{- else }}
  {{- with lookup "apps/v1" "Deployment" .Release.Namespace (include "triq.name" .) }}
  # As many as there are. Without the field, the upgrade that turns autoscaling on would leave one pod.
  replicas: {{ .spec.replicas }}
  {{- end }}
  {{- end }}
  minReadySeconds: 5
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: {{- include "triq.selector" . | nindent 6 }}
  template: {{- include "triq.pod" . | nindent 4 }}
{{- end }}
