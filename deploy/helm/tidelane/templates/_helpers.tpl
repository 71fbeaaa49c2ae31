{{- define "tidelane.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* Not empty if pods get their GPUs from Tidelane's device plug-in. */}}
{{- define "tidelane.byKubelet" -}}
{{- $delivery := .Values.gpuDelivery | default (empty .Values.agent.emulateGpus | ternary "kubelet" "variable") }}
{{- if eq $delivery "kubelet" }}yes
{{- else if ne $delivery "variable" }}{{ fail "gpuDelivery: write kubelet or variable." }}
{{- end }}
{{- end }}

{{- define "tidelane.scheme" -}}
{{ ternary "https" "http" .Values.tls.enabled }}
{{- end }}

{{- define "tidelane.gatewayUrl" -}}
{{ .Values.gateway.url | default (printf "%s://%s-gateway.%s.svc:7421" (include "tidelane.scheme" .) .Release.Name .Release.Namespace) }}
{{- end }}

{{- define "tidelane.url" -}}
{{- if .Values.server.enabled -}}
{{ .Values.server.url | default (printf "%s://%s-server.%s.svc:7420" (include "tidelane.scheme" .) .Release.Name .Release.Namespace) }}
{{- else -}}
{{ required "server.url: without a server of its own, the release needs the URL of one." .Values.server.url }}
{{- end -}}
{{- end }}

{{/* The templates that take (list $ PART) are for one of server, gateway, agent, webhook, release. */}}

{{- define "tidelane.account" -}}
{{- $ := first . -}}
system:serviceaccount:{{ $.Release.Namespace }}:{{ $.Release.Name }}-{{ last . }}
{{- end }}

{{- define "tidelane.subject" -}}
{{- $ := first . -}}
{kind: ServiceAccount, name: {{ $.Release.Name }}-{{ last . }}, namespace: {{ $.Release.Namespace }}}
{{- end }}

{{- define "tidelane.labels" -}}
{{- $ := first . -}}
{app.kubernetes.io/name: tidelane, app.kubernetes.io/instance: {{ $.Release.Name }}, app.kubernetes.io/component: {{ last . }}}
{{- end }}

{{- define "tidelane.metadata" -}}
{{- $ := first . -}}
name: {{ $.Release.Name }}-{{ last . }}
namespace: {{ $.Release.Namespace }}
labels: {{ include "tidelane.labels" . }}
{{- end }}

{{- define "tidelane.pullSecrets" -}}
imagePullSecrets: [{{ range .Values.image.pullSecrets }}{name: {{ quote . }}}, {{ end }}]
{{- end }}

{{- define "tidelane.unprivilegedPod" -}}
{{ include "tidelane.pullSecrets" . }}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
  {{- if not .Values.openshift }}
  runAsUser: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  {{- end }}
{{- end }}

{{- define "tidelane.unprivilegedContainer" -}}
image: {{ include "tidelane.image" . }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "tidelane.extraEnv" -}}
{{- range .Values.extraEnv }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "tidelane.join" -}}
tidelane kubernetes join --url={{ include "tidelane.url" . | squote }} --pool={{ .Values.pool.name | squote }}
{{- end }}

{{- define "tidelane.identity" -}}
name: identity
projected:
  sources:
    - serviceAccountToken: {path: token, audience: tidelane, expirationSeconds: 600}
{{- end }}

{{/* The certificate authority, as a Secret's data. One rendering makes it at most once. */}}
{{- define "tidelane.authority" -}}
{{- if not .Values.tls.authority }}
{{- $data := (lookup "v1" "Secret" .Release.Namespace (printf "%s-authority" .Release.Name)).data }}
{{- if not $data }}
{{- $made := genCA "tidelane" 3650 }}
{{- $data = dict "tls.crt" (b64enc $made.Cert) "tls.key" (b64enc $made.Key) }}
{{- end }}
{{- $_ := set .Values.tls "authority" $data }}
{{- end }}
{{- toJson .Values.tls.authority }}
{{- end }}

{{/* The server and the gateway read their certificates once, so a change must restart them. */}}
{{- define "tidelane.restartForTls" -}}
{{- if .Values.tls.enabled -}}
annotations: {checksum/tls: {{ print (index (include "tidelane.authority" . | fromJson) "tls.crt") .Values.tls.hosts | sha256sum | quote }}}
{{- end }}
{{- end }}

{{/* The file by which agents and gateways check the server. Empty for the system's certificates. */}}
{{- define "tidelane.caFile" -}}
{{- if .Values.server.ca -}}
/var/run/tidelane-ca/server.crt
{{- else if and .Values.server.enabled .Values.tls.enabled -}}
/var/run/tidelane-ca/ca.crt
{{- end }}
{{- end }}
