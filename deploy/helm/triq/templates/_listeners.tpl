{{/* Every open port as YAML: the one list from which come the configuration, the Services and the network policy. */}}
{{- define "triq.ports" -}}
{{- $tls := .Values.tls -}}
{{- if and (not $tls.secretName) (or $tls.only (ne $tls.clientCertificates "none")) -}}
{{- fail "tls.only and tls.clientCertificates need tls.secretName" -}}
{{- end -}}
{{- if and (ne $tls.clientCertificates "none") (not $tls.clientCASecret) -}}
{{- fail "tls.clientCertificates needs tls.clientCASecret" -}}
{{- end -}}
{{- if and (eq $tls.clientCertificates "required") (not $tls.only) -}}
{{- fail "tls.clientCertificates=required needs tls.only, since the other ports would ask for none" -}}
{{- end -}}
{{- $kinds := dict "mqtt" (list "tcp" "ssl") "websocket" (list "ws" "wss") "resp" (list "resp" "resps") "amqp" (list "amqp" "amqps") "http" (list "http" "https") -}}
{{- range $protocol, $listener := .Values.listeners }}
{{- if or $listener.enabled (eq $protocol "http") }}
{{- if not $tls.only }}
- { protocol: {{ $protocol }}, name: {{ $protocol }}, kind: {{ first (get $kinds $protocol) }}, port: {{ $listener.port }}, tls: false }
{{- end }}
{{- if $tls.secretName }}
- { protocol: {{ $protocol }}, name: {{ $protocol }}-tls, kind: {{ last (get $kinds $protocol) }}, port: {{ $listener.tlsPort }}, tls: true }
{{- end }}
{{- end }}
{{- end }}
{{- end -}}

{{/* The name of the port that the probes and Prometheus use. */}}
{{- define "triq.httpPort" -}}
{{- ternary "http-tls" "http" .Values.tls.only -}}
{{- end -}}

{{/* triq.conf. JSON is HOCON too. */}}
{{- define "triq.config" -}}
{{- $listeners := dict "http" (dict "management" (dict "enable" false)) -}}
{{- range list "tcp" "resp" "amqp" "http" -}}
{{- $_ := mergeOverwrite $listeners (dict . (dict "default" (dict "enable" false))) -}}
{{- end -}}
{{- $certificates := .Values.tls.clientCertificates -}}
{{- range include "triq.ports" . | fromYamlArray -}}
{{- $listener := dict "enable" true "bind" (printf "%s:%d" $.Values.bindAddress (int .port)) -}}
{{- if (get $.Values.listeners .protocol).proxyProtocol -}}
{{- $_ := set $listener "proxy_protocol" true -}}
{{- end -}}
{{- if and .tls (ne .protocol "http") (ne $certificates "none") -}}
{{- $_ := set $listener "ssl_options" (dict "verify" "verify_peer" "cacertfile" "/run/triq/client-ca/ca.crt" "fail_if_no_peer_cert" (eq $certificates "required") "peer_cert_as_username" "cn") -}}
{{- end -}}
{{- $_ := mergeOverwrite $listeners (dict .kind (dict "default" $listener)) -}}
{{- end -}}
{{- $config := dict "listeners" $listeners -}}
{{- $_ := set $config "admin" (dict "username" .Values.admin.username "password_file" "/run/triq/admin/password") -}}
{{- $_ = set $config "monitor" (dict "username" .Values.monitor.username "password_file" "/run/triq/monitor/password" "reset" true) -}}
{{- if .Values.tls.secretName -}}
{{- $_ = set $config "tls" (dict "certfile" "/run/triq/tls/tls.crt" "keyfile" "/run/triq/tls/tls.key") -}}
{{- end -}}
{{- range $key, $value := pick .Values.signIn "authentication" "authorization" -}}
{{- if $value -}}
{{- $_ = set $config $key (deepCopy $value) -}}
{{- end -}}
{{- end -}}
{{- mergeOverwrite $config (deepCopy .Values.config) | toPrettyJson -}}
{{- end -}}
