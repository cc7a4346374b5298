{{/* Short enough for the longest suffix, and for the label that a StatefulSet gives its pods. */}}
{{- define "triq.name" -}}
{{- $own := ternary .Release.Name (printf "%s-triq" .Release.Name) (contains "triq" .Release.Name) -}}
{{- .Values.fullnameOverride | default $own | trunc 52 | trimSuffix "-" -}}
{{- end -}}

{{- define "triq.selector" -}}
app.kubernetes.io/name: triq
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "triq.labels" -}}
{{ include "triq.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Takes the context, a suffix for the name, and optionally more labels. */}}
{{- define "triq.metadata" -}}
{{- $ := first . -}}
name: {{ include "triq.name" $ }}{{ index . 1 }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "triq.labels" $ | nindent 2 }}
  {{- range slice . 2 }}
  {{- with . }}{{ toYaml . | nindent 2 }}{{ end }}
  {{- end }}
{{- end -}}

{{/* Takes the context, and admin or monitor. */}}
{{- define "triq.secretName" -}}
{{- $ := first . -}}
{{- (get $.Values (last .)).existingSecret | default (printf "%s-%s" (include "triq.name" $) (last .)) -}}
{{- end -}}
