{{- $source := include "tidelane.tlsSource" . }}
{{- $hosts := include "tidelane.hosts" . | fromJson }}
{{- if eq $source "job" }}
{{- $part := list . "certificates" }}
{{- $name := printf "%s-certificates" .Release.Name }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "tidelane.metadata" $part | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "tidelane.metadata" $part | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [secrets, configmaps], verbs: [create]}
  - apiGroups: [""]
    resources: [secrets, configmaps]
    resourceNames:
      {{- range list "authority" "ca" "webhook" "server-certificate" "gateway-certificate" }}
      - {{ $.Release.Name }}-{{ . }}
      {{- end }}
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "tidelane.metadata" $part | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: [{{ include "tidelane.subject" $part }}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [{{ .Release.Name }}]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects: [{{ include "tidelane.subject" $part }}]
---
# Not a hook: one that runs after the rest would never start under `helm install --wait`.
# A Job cannot change, so its name changes with whatever may call for another run.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name | trunc 41 }}-certificates-{{ print (toJson .Values) .Chart.Version .Release.Revision | sha256sum | trunc 8 }}
  namespace: {{ .Release.Namespace }}
  labels: {{ include "tidelane.labels" $part }}
spec:
  template:
    spec:
      serviceAccountName: {{ $name }}
      restartPolicy: OnFailure
      {{- include "tidelane.unprivilegedPod" . | nindent 6 }}
      containers:
        - name: certificates
          {{- include "tidelane.unprivilegedContainer" . | nindent 10 }}
          command:
            - tidelane
            - kubernetes
            - certificates
            - --release={{ .Release.Name }}
            - --namespace={{ .Release.Namespace }}
            {{- range $for, $names := $hosts }}
            {{- range $names }}
            - {{ printf "--%s-host=%s" $for . | quote }}
            {{- end }}
            {{- end }}
          env:
            {{- include "tidelane.extraEnv" . | nindent 12 }}
{{- /* Chart 0.1.0 rendered these itself. One upgrade marks them as kept, and the next lets them go. */}}
{{- range $suffix, $kind := dict "authority" "Secret" "webhook" "Secret" "ca" "ConfigMap" }}
{{- $found := lookup "v1" $kind $.Release.Namespace (printf "%s-%s" $.Release.Name $suffix) }}
{{- $notes := dig "metadata" "annotations" dict $found }}
{{- if and (hasKey $notes "meta.helm.sh/release-name") (not (hasKey $notes "helm.sh/resource-policy")) }}
---
apiVersion: v1
kind: {{ $kind }}
metadata:
  {{- include "tidelane.metadata" (list $ $suffix) | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
{{ pick $found "type" "data" | toYaml }}
{{- end }}
{{- end }}
{{- else if and (eq $source "secrets") .Values.tls.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tidelane.metadata" (list . "ca") | nindent 2 }}
data:
  ca.crt: {{ quote .Values.tls.ca }}
{{- end }}
{{- with .Values.server.ca }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tidelane.metadata" (list $ "server-ca") | nindent 2 }}
data:
  ca.crt: {{ quote . }}
{{- end }}
