apiVersion: v1
kind: ConfigMap
metadata: {{- include "triq.metadata" (list . "") | nindent 2 }}
data:
  triq.conf: | {{- include "triq.config" . | nindent 4 }}
