{{- if eq (include "tidelane.tlsSource" .) "cert-manager" }}
{{- $issuer := .Values.tls.issuerRef }}
{{- if not $issuer }}
{{- $issuer = dict "name" (printf "%s-authority" .Release.Name) }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "tidelane.metadata" (list . "self-signed") | nindent 2 }}
spec: {selfSigned: {}}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "tidelane.metadata" (list . "authority") | nindent 2 }}
spec:
  secretName: {{ $issuer.name }}
  isCA: true
  commonName: tidelane
  duration: 87600h0m0s
  privateKey: {rotationPolicy: Never}  # Callers' copies of the certificate then outlast a renewal.
  issuerRef: {name: {{ .Release.Name }}-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "tidelane.metadata" (list . "authority") | nindent 2 }}
spec: {ca: {secretName: {{ $issuer.name }}}}
{{- end }}
{{- $wanted := dict "webhook" (list (printf "%s-webhook.%s.svc" .Release.Name .Release.Namespace)) }}
{{- range $part, $hosts := include "tidelane.hosts" . | fromJson }}
{{- $_ := set $wanted (print $part "-certificate") $hosts }}
{{- /* It is only for its Secret's ca.crt. A node can read all of a Secret that a pod there mounts. */}}
{{- $_ := set $wanted "ca" (list (printf "%s-ca.%s.svc" $.Release.Name $.Release.Namespace)) }}
{{- end }}
{{- range $suffix, $hosts := $wanted }}
{{- $addresses := list }}
{{- $names := list }}
{{- range $hosts }}
{{- if regexMatch "^[0-9.]+$|:" . }}
{{- $addresses = append $addresses . }}
{{- else }}
{{- $names = append $names . }}
{{- end }}
{{- end }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "tidelane.metadata" (list $ $suffix) | nindent 2 }}
spec:
  secretName: {{ $.Release.Name }}-{{ $suffix }}
  dnsNames: {{ toJson $names }}
  {{- with $addresses }}
  ipAddresses: {{ toJson . }}
  {{- end }}
  issuerRef: {{ toJson $issuer }}
{{- end }}
{{- end }}
