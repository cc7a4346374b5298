{{- range $which, $user := pick .Values "admin" "monitor" }}
{{- if not $user.existingSecret }}
{{- $old := lookup "v1" "Secret" $.Release.Namespace (include "triq.secretName" (list $ $which)) }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "triq.metadata" (list $ (printf "-%s" $which)) | nindent 2 }}
  annotations:
    # The users are in the store, which outlives the release.
    helm.sh/resource-policy: keep
type: kubernetes.io/basic-auth
data:
  username: {{ $user.username | b64enc | quote }}
  password: {{ dig "data" "password" (randAlphaNum 32 | b64enc) $old | quote }}
{{- end }}
{{- end }}
