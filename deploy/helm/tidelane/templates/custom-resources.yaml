{{- if and .Values.server.enabled .Values.customResources }}
{{- /* A column is its title, its type and its path. */}}
{{- $kinds := dict
  "Queue" (dict "plural" "queues" "columns" (list
    "Used number .status.used" "Guarantee number .status.guarantee" "Limit number .status.limit" "Waiting integer .status.waiting"))
  "Grant" (dict "plural" "grants" "columns" (list
    "Queue string .spec.queue" "Online boolean .spec.online" "Priority integer .spec.priority"))
  "Policy" (dict "plural" "policies" "columns" (list "Action string .spec.action"))
  "Budget" (dict "plural" "budgets" "columns" (list
    "Spent number .status.spent" "Limit number .status.limit" "Unit string .status.unit" "State string .status.state")) }}
{{- range $kind, $each := $kinds }}
# Not in the chart's crds folder, which Helm never upgrades.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: {{ $each.plural }}.tidelane.dev
  annotations: {helm.sh/resource-policy: keep}
spec:
  group: tidelane.dev
  scope: Cluster
  names: {kind: {{ $kind }}, plural: {{ $each.plural }}, singular: {{ lower $kind }}, categories: [tidelane]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        {{- range $each.columns }}
        {{- $column := splitList " " . }}
        - {name: {{ first $column }}, type: {{ index $column 1 }}, jsonPath: {{ last $column }}}
        {{- end }}
        - {name: Message, type: string, priority: 1, jsonPath: '.status.conditions[?(@.type=="Ready")].message'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              description: The fields of a Tidelane spec of the type {{ lower $kind }}, without its type and name.
              type: object
              # The server refuses a misspelt field. Pruned, it could silently widen a grant.
              x-kubernetes-preserve-unknown-fields: true
            status:
              type: object
              properties:
                observedGeneration: {type: integer}
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, lastTransitionTime]
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      observedGeneration: {type: integer}
                      lastTransitionTime: {type: string, format: date-time}
                {{- range $each.columns }}
                {{- $column := splitList " " . }}
                {{- if hasPrefix ".status." (last $column) }}
                {{ trimPrefix ".status." (last $column) }}: {type: {{ index $column 1 }}}
                {{- end }}
                {{- end }}
---
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-custom-resources
rules:
  {{- range $kinds }}
  - {apiGroups: [tidelane.dev], resources: [{{ .plural }}], verbs: [list, watch]}
  - {apiGroups: [tidelane.dev], resources: [{{ .plural }}/status], verbs: [patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ .Release.Name }}-custom-resources
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ .Release.Name }}-custom-resources}
subjects: [{{ include "tidelane.subject" (list . "server") }}]
{{- end }}
