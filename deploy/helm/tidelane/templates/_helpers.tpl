{{- define "tidelane.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "tidelane.url" -}}
{{- if .Values.server.enabled -}}
{{ .Values.server.url | default (printf "http://%s-server.%s.svc:7420" .Release.Name .Release.Namespace) }}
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
