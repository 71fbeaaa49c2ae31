{{- range list "server" "gateway" "agent" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "tidelane.metadata" (list $ .) | nindent 2 }}
---
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-server
rules:
  - {apiGroups: [""], resources: [nodes, namespaces], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch, delete]}
  - {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes], verbs: [get]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [get]}
  - {apiGroups: [""], resources: [pods/eviction, events], verbs: [create]}
  - {apiGroups: [kubevirt.io], resources: [virtualmachines], verbs: [get, patch]}
  - {apiGroups: [kubevirt.io], resources: [virtualmachines/status], verbs: [patch]}
  - {apiGroups: [kubevirt.io], resources: [virtualmachineinstances], verbs: [get, delete]}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-agent
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  {{- if .Values.openshift }}
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]}
  {{- end }}
---
{{- range list "server" "agent" }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $.Release.Name }}-{{ . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $.Release.Name }}-{{ . }}}
subjects: [{{ include "tidelane.subject" (list $ .) }}]
---
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .Release.Name }}-server
  namespace: {{ .Values.workNamespace }}
rules:
  - {apiGroups: [""], resources: [pods, secrets], verbs: [create]}
  - {apiGroups: [""], resources: [pods/exec, pods/portforward], verbs: [get, create]}
  - {apiGroups: [""], resources: [podtemplates], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ .Release.Name }}-server
  namespace: {{ .Values.workNamespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}-server}
subjects: [{{ include "tidelane.subject" (list . "server") }}]
---
# RBAC cannot follow a label, so this keeps the server's writes to the namespaces that opted in.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Name }}-server
spec:
  matchConstraints:
    namespaceSelector:
      matchExpressions:
        - {key: tidelane.dev/pool, operator: NotIn, values: [{{ quote .Values.pool.name }}]}
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [{{ .Values.workNamespace }}]}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods, pods/eviction], operations: [CREATE, UPDATE, DELETE]}
      - {apiGroups: [kubevirt.io], apiVersions: ["*"], resources: [virtualmachines, virtualmachines/status, virtualmachineinstances], operations: [UPDATE, DELETE]}
  validations:
    # The leader also moves its label between the servers' pods.
    - expression: >-
        request.userInfo.username != '{{ include "tidelane.account" (list . "server") }}' ||
        request.operation == 'UPDATE' && request.namespace == '{{ .Release.Namespace }}' &&
        oldObject.spec.?serviceAccountName.orValue('') == '{{ .Release.Name }}-server' &&
        object.spec == oldObject.spec
      message: this namespace is not labelled tidelane.dev/pool={{ .Values.pool.name }}.
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ .Release.Name }}-server
spec:
  policyName: {{ .Release.Name }}-server
  validationActions: [Deny]
