# It has no rights: triq never calls Kubernetes.
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "triq.metadata" (list . "") | nindent 2 }}
automountServiceAccountToken: false
