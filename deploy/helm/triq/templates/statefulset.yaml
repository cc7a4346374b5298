{{- if eq .Values.store "embedded" }}
{{- $replicas := ternary 1 (int .Values.replicas) (kindIs "invalid" .Values.replicas) }}
{{- if or (gt $replicas 1) .Values.autoscaling.enabled }}
{{- fail "the embedded store has one replica, since each further one would be a broker of its own with other messages; use store=foundationdb for more" }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "triq.metadata" (list . "") | nindent 2 }}
spec:
  replicas: {{ $replicas }}
  # In order, a pod that never becomes ready would not be replaced by the upgrade that mends it.
  podManagementPolicy: Parallel
  serviceName: {{ include "triq.name" . }}-nodes
  selector:
    matchLabels: {{- include "triq.selector" . | nindent 6 }}
  template: {{- include "triq.pod" . | nindent 4 }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: {{ .Values.embedded.size | quote }} }
        {{- with .Values.embedded.storageClass }}
        storageClassName: {{ . | quote }}
        {{- end }}
        {{- with .Values.embedded.dataSource }}
        dataSource: {{- toYaml . | nindent 10 }}
        {{- end }}
{{- end }}
