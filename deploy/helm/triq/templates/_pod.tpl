{{/* What both containers have. */}}
{{- define "triq.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
resources: {{- toYaml .Values.resources | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
{{- end -}}

{{/* The pod of either workload. */}}
{{- define "triq.pod" -}}
{{- $clustered := eq .Values.store "foundationdb" -}}
{{- $probed := printf "port: %s, scheme: %s" (include "triq.httpPort" .) (ternary "HTTPS" "HTTP" .Values.tls.only) -}}
metadata:
  labels:
    {{- include "triq.labels" . | nindent 4 }}
    {{- with .Values.podLabels }}{{ toYaml . | nindent 4 }}{{ end }}
  annotations:
    # The file is read at start-up, so a change must replace the pods.
    checksum/config: {{ include "triq.config" . | sha256sum | quote }}
    {{- with .Values.podAnnotations }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  serviceAccountName: {{ include "triq.name" . }}
  automountServiceAccountToken: false
  enableServiceLinks: false
  terminationGracePeriodSeconds: {{ add (ternary .Values.preStopSeconds 0 $clustered) .Values.drainSeconds }}
  securityContext:
    {{- range $field, $value := .Values.podSecurityContext }}
    {{- if not (kindIs "invalid" $value) }}{{ dict $field $value | toYaml | nindent 4 }}{{ end }}
    {{- end }}
  {{- range $field, $value := pick .Values "nodeSelector" "tolerations" "affinity" "priorityClassName" | merge (dict "imagePullSecrets" .Values.image.pullSecrets) }}
  {{- if $value }}{{ dict $field $value | toYaml | nindent 2 }}{{ end }}
  {{- end }}
  {{- if $clustered }}
  topologySpreadConstraints:
    {{- range .Values.spread.topologyKeys }}
    - topologyKey: {{ . | quote }}
      maxSkew: 1
      whenUnsatisfiable: {{ $.Values.spread.whenUnsatisfiable }}
      matchLabelKeys: [pod-template-hash]
      labelSelector:
        matchLabels: {{- include "triq.selector" $ | nindent 10 }}
    {{- end }}
  initContainers:
    # The client rewrites its cluster file when the coordinators change, and a ConfigMap cannot be written to. The
    # operator publishes an empty one until the database is up.
    - name: cluster-file
      {{- include "triq.container" . | nindent 6 }}
      command:
        - sh
        - -c
        - |
          trap 'exit 1' TERM
          until [ -s /run/triq/fdb/cluster-file ]; do echo "waiting for FoundationDB's cluster file"; sleep 2; done
          cat /run/triq/fdb/cluster-file > /var/lib/triq/fdb.cluster
      volumeMounts:
        - { name: fdb, mountPath: /run/triq/fdb, readOnly: true }
        - { name: data, mountPath: /var/lib/triq }
  {{- end }}
  containers:
    - name: triq
      {{- include "triq.container" . | nindent 6 }}
      args:
        - serve
        - --config=/etc/triq/triq.conf
        {{- if $clustered }}
        - --fdb-cluster-file=/var/lib/triq/fdb.cluster
        - --cluster=$(POD_IP):7883
        {{- else }}
        - --data-dir=/var/lib/triq/triq-data
        {{- end }}
      env:
        - name: POD_IP
          valueFrom:
            fieldRef: { fieldPath: status.podIP }
        {{- with .Values.extraEnv }}{{ toYaml . | nindent 8 }}{{ end }}
      ports:
        {{- range include "triq.ports" . | fromYamlArray }}
        - { name: {{ .name }}, containerPort: {{ .port }} }
        {{- end }}
        {{- if $clustered }}
        - { name: cluster, containerPort: 7883 }
        {{- end }}
      # Nothing answers until the embedded store has been checked and opened.
      startupProbe:
        httpGet: { path: /healthz, {{ $probed }} }
        periodSeconds: 2
        failureThreshold: 300
      # This passes while the store is away, since a restart would not bring that back.
      livenessProbe:
        httpGet: { path: /healthz, {{ $probed }} }
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      # This passes during an alarm, so that consumers can drain the pod.
      readinessProbe:
        httpGet: { path: /readyz, {{ $probed }} }
        periodSeconds: 3
        timeoutSeconds: 3
        failureThreshold: 3
      {{- if and $clustered .Values.preStopSeconds }}
      lifecycle:
        preStop:
          exec:
            command: [sleep, {{ .Values.preStopSeconds | quote }}]
      {{- end }}
      volumeMounts:
        - { name: data, mountPath: /var/lib/triq }
        - { name: config, mountPath: /etc/triq, readOnly: true }
        - { name: admin, mountPath: /run/triq/admin, readOnly: true }
        - { name: monitor, mountPath: /run/triq/monitor, readOnly: true }
        {{- if .Values.tls.secretName }}
        - { name: tls, mountPath: /run/triq/tls, readOnly: true }
        {{- end }}
        {{- if .Values.tls.clientCASecret }}
        - { name: client-ca, mountPath: /run/triq/client-ca, readOnly: true }
        {{- end }}
        {{- if .Values.signIn.secretName }}
        - { name: sign-in, mountPath: /run/triq/sign-in, readOnly: true }
        {{- end }}
        {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
  volumes:
    - name: config
      configMap: { name: {{ include "triq.name" . }} }
    {{- range list "admin" "monitor" }}
    - name: {{ . }}
      secret: { secretName: {{ include "triq.secretName" (list $ .) | quote }}, defaultMode: 288 } # 0440
    {{- end }}
    {{- with .Values.tls.secretName }}
    - name: tls
      secret: { secretName: {{ . | quote }}, defaultMode: 288 }
    {{- end }}
    {{- with .Values.signIn.secretName }}
    - name: sign-in
      secret: { secretName: {{ . | quote }}, defaultMode: 288 }
    {{- end }}
    {{- with .Values.tls.clientCASecret }}
    - name: client-ca
      # The Secret may hold the authority's key too.
      secret: { secretName: {{ . | quote }}, items: [{ key: ca.crt, path: ca.crt }], defaultMode: 288 }
    {{- end }}
    {{- if $clustered }}
    {{- $fdb := .Values.foundationdb }}
    - name: fdb
      configMap:
        name: {{ $fdb.configMap | default (printf "%s-config" (required "store=foundationdb needs foundationdb.clusterName or foundationdb.configMap" ($fdb.configMap | default $fdb.clusterName))) | quote }}
        items: [{ key: cluster-file, path: cluster-file }]
    - name: data
      emptyDir: { sizeLimit: 1Mi }
    {{- end }}
    {{- with .Values.extraVolumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end -}}
