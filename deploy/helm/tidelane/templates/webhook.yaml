{{- $part := list . "webhook" }}
{{- $name := printf "%s-webhook" .Release.Name }}
{{- $source := include "tidelane.tlsSource" . }}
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
{{- $client := dict "service" (dict "name" $name "namespace" .Release.Namespace "path" "/admit") }}
{{- if eq $source "secrets" }}
{{- $_ := set $client "caBundle" (b64enc .Values.tls.ca) }}
{{- else if eq $source "job" }}
{{- /* The Job writes it. Where Helm can see it, an upgrade leaves no webhook without it meanwhile. */}}
{{- with dig "data" "ca.crt" "" (lookup "v1" "Secret" .Release.Namespace $name) }}
{{- $_ := set $client "caBundle" . }}
{{- end }}
{{- end }}
{{- $common := dict
  "admissionReviewVersions" (list "v1")
  "sideEffects" "None"
  "failurePolicy" "Fail"
  "namespaceSelector" (dict "matchLabels" (dict "tidelane.dev/pool" .Values.pool.name))
  "clientConfig" $client }}
# The conditions are checked inside the API server. While the webhook is down, they let through
# everything that has nothing to do with Tidelane, and every ordinary update of its pods.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ .Release.Name }}
  {{- if eq $source "cert-manager" }}
  annotations: {cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/{{ $name }}}
  {{- end }}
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
      # `tidelane kubernetes ungate` passes, for whoever has the verb "ungate" on the pool.
      - name: another-changes-marks-gpus-or-gates
        expression: >-
          request.userInfo.username != '{{ include "tidelane.account" (list . "server") }}' &&
          !(object.metadata.?labels[?'tidelane.dev/allocation'].orValue('') == 'ungated' &&
          oldObject.spec.?schedulingGates.orValue([]).exists(g, g.name == 'tidelane.dev/placement') &&
          authorizer.group('tidelane.dev').resource('pools').name('{{ .Values.pool.name }}').check('ungate').allowed()) && (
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
      - {apiGroups: [kubevirt.io], apiVersions: [v1], resources: [virtualmachines], operations: [CREATE, UPDATE]}
    matchConditions:
      - name: labelled
        expression: >-
          'tidelane.dev/queue' in object.metadata.?labels.orValue({}) ||
          'tidelane.dev/queue' in object.spec.?template.?metadata.?labels.orValue({}) ||
          'tidelane.dev/queue' in object.spec.?jobTemplate.?metadata.?labels.orValue({})
      # While the webhook is down, owners can still start, stop and delete their virtual machines.
      - name: changes-a-machines-marks
        expression: >-
          request.kind.kind != 'VirtualMachine' || oldObject == null ||
          object.metadata.?labels != oldObject.metadata.?labels ||
          object.metadata.?annotations.orValue({}).exists(k, k.contains('tidelane.dev/') &&
          oldObject.metadata.?annotations[?k] != object.metadata.?annotations[?k]) ||
          oldObject.metadata.?annotations.orValue({}).exists(k, k.contains('tidelane.dev/') &&
          !(k in object.metadata.?annotations.orValue({}))) ||
          object.spec.?template.?metadata != oldObject.spec.?template.?metadata
