{{- $part := list . "webhook" }}
{{- $name := printf "%s-webhook" .Release.Name }}
{{- $tls := (lookup "v1" "Secret" .Release.Namespace $name).data }}
{{- if not $tls }}
{{- $authority := genCA "tidelane" 3650 }}
{{- $host := printf "%s.%s.svc" $name .Release.Namespace }}
{{- $own := genSignedCert "tidelane-webhook" nil (list $host) 3650 $authority }}
{{- $tls = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $own.Cert) "tls.key" (b64enc $own.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "tidelane.metadata" $part | nindent 2 }}
type: kubernetes.io/tls
data: {{ toJson $tls }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tidelane.metadata" $part | nindent 2 }}
spec:
  replicas: {{ .Values.webhook.replicas }}
  selector:
    matchLabels: {{ include "tidelane.labels" $part }}
  template:
    metadata:
      labels: {{ include "tidelane.labels" $part }}
      annotations: {checksum/certificate: {{ index $tls "tls.crt" | sha256sum | quote }}}
    spec:
      automountServiceAccountToken: false
      {{- include "tidelane.unprivilegedPod" . | nindent 6 }}
      containers:
        - name: webhook
          {{- include "tidelane.unprivilegedContainer" . | nindent 10 }}
          command:
            - tidelane
            - kubernetes
            - webhook
            - --listen=0.0.0.0
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            - --runtime-class={{ .Values.runtimeClassName }}
            - --agent-home={{ .Values.agent.stateFolder }}
            {{- if include "tidelane.byKubelet" . }}
            - --by-kubelet
            {{- end }}
          ports: [{name: https, containerPort: 8443}]
          readinessProbe: {tcpSocket: {port: https}, periodSeconds: 2}
          resources: {{ toJson .Values.webhook.resources }}
          volumeMounts: [{name: tls, mountPath: /tls}]
      volumes: [{name: tls, secret: {secretName: {{ $name }}}}]
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tidelane.metadata" $part | nindent 2 }}
spec:
  selector: {{ include "tidelane.labels" $part }}
  ports: [{name: https, port: 443, targetPort: https}]
---
{{- $common := dict
  "admissionReviewVersions" (list "v1")
  "sideEffects" "None"
  "failurePolicy" "Fail"
  "namespaceSelector" (dict "matchLabels" (dict "tidelane.dev/pool" .Values.pool.name))
  "clientConfig" (dict
    "caBundle" (index $tls "ca.crt")
    "service" (dict "name" $name "namespace" .Release.Namespace "path" "/admit")) }}
# The conditions are checked inside the API server. While the webhook is down, they let through
# everything that has nothing to do with Tidelane, and every ordinary update of its pods.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ .Release.Name }}
webhooks:
  - name: new-pods.tidelane.dev
    {{- toYaml $common | nindent 4 }}
    rules: [{apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}]
    matchConditions:
      - name: marked
        expression: >-
          object.metadata.?labels.orValue({}).exists(k, k.contains('tidelane.dev/')) ||
          object.metadata.?annotations.orValue({}).exists(k, k.contains('tidelane.dev/'))
  - name: changed-pods.tidelane.dev
    {{- toYaml $common | nindent 4 }}
    rules: [{apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}]
    matchConditions:
      # One condition, because all are evaluated, and the server's writes should cost little.
      - name: another-changes-marks-gpus-or-gates
        expression: >-
          request.userInfo.username != '{{ include "tidelane.account" (list . "server") }}' && (
          {{- range $kind := list "labels" "annotations" }}
          {{- range $pair := list (list "object" "oldObject") (list "oldObject" "object") }}
          {{ first $pair }}.metadata.?{{ $kind }}.orValue({}).exists(k, k.contains('tidelane.dev/') &&
          {{ last $pair }}.metadata.?{{ $kind }}[?k] != {{ first $pair }}.metadata.?{{ $kind }}[?k]) ||
          {{- end }}
          {{- end }}
          'tidelane.dev/taken' in oldObject.metadata.?annotations.orValue({}) &&
          object.spec.containers.exists(c, 'nvidia.com/gpu' in c.?resources.?limits.orValue({})) ||
          object.spec.?schedulingGates.orValue([]).exists(g, g.name == 'tidelane.dev/placement') !=
          oldObject.spec.?schedulingGates.orValue([]).exists(g, g.name == 'tidelane.dev/placement'))
  - name: reapplied-jobs.tidelane.dev
    {{- toYaml $common | nindent 4 }}
    rules: [{apiGroups: [batch], apiVersions: [v1], resources: [jobs], operations: [UPDATE]}]
    matchConditions:
      - name: undoes-the-failure-policy
        expression: >-
          'tidelane.dev/queue' in oldObject.spec.template.?metadata.?labels.orValue({}) && (
          object.spec.?podFailurePolicy != oldObject.spec.?podFailurePolicy ||
          object.spec.?podReplacementPolicy != oldObject.spec.?podReplacementPolicy)
  - name: controllers.tidelane.dev
    {{- toYaml $common | nindent 4 }}
    rules:
      - {apiGroups: [batch], apiVersions: [v1], resources: [jobs], operations: [CREATE]}
      - {apiGroups: [batch], apiVersions: [v1], resources: [cronjobs], operations: [CREATE, UPDATE]}
      - {apiGroups: [apps], apiVersions: [v1], resources: [deployments, statefulsets], operations: [CREATE, UPDATE]}
    matchConditions:
      - name: labelled
        expression: >-
          'tidelane.dev/queue' in object.metadata.?labels.orValue({}) ||
          'tidelane.dev/queue' in object.spec.?template.?metadata.?labels.orValue({}) ||
          'tidelane.dev/queue' in object.spec.?jobTemplate.?metadata.?labels.orValue({})
