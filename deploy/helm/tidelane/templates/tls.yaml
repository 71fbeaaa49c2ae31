{{- if .Values.tls.enabled }}
{{- $authority := include "tidelane.authority" . | fromJson }}
# No pod mounts this. It is kept so that callers' copies of the certificate stay good over upgrades.
apiVersion: v1
kind: Secret
metadata:
  {{- include "tidelane.metadata" (list . "authority") | nindent 2 }}
type: kubernetes.io/tls
data: {{ toJson $authority }}
{{- $signer := buildCustomCert (index $authority "tls.crt") (index $authority "tls.key") }}
{{- $urls := dict "gateway" (include "tidelane.gatewayUrl" .) }}
{{- if .Values.server.enabled }}
{{- $_ := set $urls "server" (include "tidelane.url" .) }}
{{- end }}
{{- range $part, $url := $urls }}
{{- if not (hasPrefix "https://" $url) }}
{{- fail (printf "%s.url: the %s speaks only HTTPS, and this is %s. Write https://, or set tls.enabled=false." $part $part $url) }}
{{- end }}
{{- $service := printf "%s-%s" $.Release.Name $part }}
{{- $qualified := printf "%s.%s" $service $.Release.Namespace }}
{{- $usual := list $service $qualified (print $qualified ".svc") (print $qualified ".svc.cluster.local") "localhost" "127.0.0.1" }}
{{- $addresses := list }}
{{- $names := list }}
{{- range concat $usual (list (urlParse $url).hostname) $.Values.tls.hosts | uniq }}
{{- if regexMatch "^[0-9.]+$|:" . }}
{{- $addresses = append $addresses . }}
{{- else }}
{{- $names = append $names . }}
{{- end }}
{{- end }}
{{- $own := genSignedCert $service $addresses $names 3650 $signer }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $service }}-tls
  namespace: {{ $.Release.Namespace }}
  labels: {{ include "tidelane.labels" (list $ $part) }}
type: kubernetes.io/tls
data:
  # With its authority, which tickets then hand to the nodes of other pools.
  tls.crt: {{ print $own.Cert $signer.Cert | b64enc }}
  tls.key: {{ b64enc $own.Key }}
{{- end }}
{{- end }}
{{- if or .Values.tls.enabled .Values.server.ca }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tidelane.metadata" (list . "ca") | nindent 2 }}
data:
  {{- if .Values.tls.enabled }}
  ca.crt: {{ index (include "tidelane.authority" . | fromJson) "tls.crt" | b64dec | quote }}
  {{- end }}
  {{- with .Values.server.ca }}
  server.crt: {{ quote . }}
  {{- end }}
{{- end }}
