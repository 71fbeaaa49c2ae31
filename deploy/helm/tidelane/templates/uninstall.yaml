# This runs after the rest is deleted, when no server or webhook is left to undo its work.
{{- $part := list . "release" }}
{{- $hook := dict "helm.sh/hook" "post-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "tidelane.metadata" $part | nindent 2 }}
  annotations: {{ toJson $hook }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-release
  annotations: {{ toJson $hook }}
rules:
  - {apiGroups: [""], resources: [namespaces], verbs: [list]}
  - {apiGroups: [""], resources: [pods], verbs: [list, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ .Release.Name }}-release
  annotations: {{ toJson $hook }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ .Release.Name }}-release}
subjects: [{{ include "tidelane.subject" $part }}]
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "tidelane.metadata" $part | nindent 2 }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "1") $hook | toJson }}
spec:
  backoffLimit: 2
  template:
    spec:
      serviceAccountName: {{ .Release.Name }}-release
      restartPolicy: Never
      {{- include "tidelane.unprivilegedPod" . | nindent 6 }}
      containers:
        - name: release
          {{- include "tidelane.unprivilegedContainer" . | nindent 10 }}
          command: [tidelane, kubernetes, release, "--pool={{ .Values.pool.name }}", "--namespace={{ .Values.workNamespace }}"]
          env:
            {{- include "tidelane.extraEnv" . | nindent 12 }}
