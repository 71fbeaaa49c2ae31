{{- define "tidelane.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* Not empty if pods get their GPUs from Tidelane's device plug-in. */}}
{{- define "tidelane.byKubelet" -}}
{{- /* An upgrade keeps the way that running pods have. Chart 0.1.0 had one, and did not note it. */}}
{{- $installed := lookup "v1" "PodTemplate" .Values.workNamespace "work" }}
{{- $kept := and $installed (dig "metadata" "annotations" "tidelane.dev/gpu-delivery" "variable" $installed) }}
{{- $delivery := .Values.gpuDelivery | default $kept | default (empty .Values.agent.emulateGpus | ternary "kubelet" "variable") }}
{{- if eq $delivery "kubelet" }}yes
{{- else if ne $delivery "variable" }}{{ fail "gpuDelivery: write kubelet or variable." }}
{{- end }}
{{- end }}

{{/*
"true" or "false", from (list $ VALUE ANNOTATION), for what would change an installation of chart
0.1.0. Where the value is not set, it is on in a new installation, and an upgrade keeps what is there.
*/}}
{{- define "tidelane.switch" -}}
{{- $installed := lookup "v1" "PodTemplate" (first .).Values.workNamespace "work" }}
{{- $kept := dig "metadata" "annotations" (last .) (empty $installed) $installed }}
{{- $given := index . 1 }}
{{- $value := kindIs "invalid" $given | ternary $kept $given | toString }}
{{- if not (has $value (list "true" "false")) }}
{{- fail (printf "controllerGangs and agent.interceptPorts: write true or false, not %q." $value) }}
{{- end }}
{{- $value }}
{{- end }}

{{- define "tidelane.interceptPorts" -}}
{{ include "tidelane.switch" (list . .Values.agent.interceptPorts "tidelane.dev/intercept-ports") }}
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

{{/* The templates that take (list $ PART) are for one of its programs, such as server or agent. */}}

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

{{- define "tidelane.tlsSource" -}}
{{- $source := .Values.tls.source | default "job" }}
{{- if not (has $source (list "job" "cert-manager" "secrets")) }}
{{- fail "tls.source: write job, cert-manager or secrets." }}
{{- else if and (eq $source "secrets") (not .Values.tls.ca) }}
{{- fail "tls.ca: with tls.source=secrets, give the certificate of the authority that signed them." }}
{{- end }}
{{- $source }}
{{- end }}

{{/* As JSON, the names and addresses for the certificates of the server and the gateway. */}}
{{- define "tidelane.hosts" -}}
{{- $urls := dict "gateway" (include "tidelane.gatewayUrl" .) }}
{{- if .Values.server.enabled }}
{{- $_ := set $urls "server" (include "tidelane.url" .) }}
{{- end }}
{{- $hosts := dict }}
{{- range $part, $url := ternary $urls dict .Values.tls.enabled }}
{{- if not (hasPrefix "https://" $url) }}
{{- fail (printf "%s.url: the %s speaks only HTTPS, and this is %s. Write https://, or set tls.enabled=false." $part $part $url) }}
{{- end }}
{{- $service := printf "%s-%s" $.Release.Name $part }}
{{- $qualified := printf "%s.%s" $service $.Release.Namespace }}
{{- $usual := list $service $qualified (print $qualified ".svc") (print $qualified ".svc.cluster.local") "localhost" "127.0.0.1" }}
{{- $_ := set $hosts $part (concat $usual (list (urlParse $url).hostname) $.Values.tls.hosts | uniq) }}
{{- end }}
{{- toJson $hosts }}
{{- end }}

{{/* The source of a volume with the authority's ca.crt. */}}
{{- define "tidelane.authority" -}}
{{- if eq (include "tidelane.tlsSource" .) "cert-manager" -}}
secret: {name: {{ .Release.Name }}-ca, items: [{key: ca.crt, path: ca.crt}]}
{{- else -}}
configMap: {name: {{ .Release.Name }}-ca}
{{- end }}
{{- end }}

{{/* The file by which agents and gateways check the server. Empty for the system's certificates. */}}
{{- define "tidelane.caFile" -}}
{{- if or .Values.server.ca (and .Values.server.enabled .Values.tls.enabled) -}}
/var/run/tidelane-ca/ca.crt
{{- end }}
{{- end }}

{{- define "tidelane.caVolume" -}}
{{- $given := printf "configMap: {name: %s-server-ca}" .Release.Name -}}
{name: ca, projected: {sources: [{ {{- empty .Values.server.ca | ternary (include "tidelane.authority" .) $given -}} }]}}
{{- end }}
