{{- if .Values.server.enabled }}
{{- $part := list . "server" }}
{{- $scheme := include "tidelane.scheme" . }}
{{- $given := dict "type" "pool" "name" .Values.pool.name "provider" "kubernetes" "namespace" .Values.workNamespace "node_prefix" .Values.pool.nodePrefix }}
{{- $release := dict "name" .Release.Name "namespace" .Release.Namespace "pool" (merge $given .Values.pool.spec) "custom_resources" (not (empty .Values.customResources)) }}
{{- $replicas := hasKey .Values.server "replicas" | ternary .Values.server.replicas 1 | int }}
{{- $several := gt $replicas 1 }}
{{- $claimed := and .Values.server.storage.size (not $several) }}
{{- if and $several (not .Values.server.envSecret) }}
{{- fail "server.replicas: several servers need PostgreSQL. Set server.envSecret to a Secret with TIDELANE_DATABASE and TIDELANE_SECRET_KEY." }}
{{- end }}
{{- /* Kubernetes would first add pods of the installed kind, whose start hook never ends on a standby. */}}
{{- $installed := lookup "apps/v1" "Deployment" .Release.Namespace (printf "%s-server" .Release.Name) }}
{{- if and $several (contains "POOL_SPEC" (dig "spec" "template" dict $installed | toJson)) }}
{{- fail "server.replicas: the installed chart runs only one server. Upgrade with one, and then add more." }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tidelane.metadata" $part | nindent 2 }}
spec:
  replicas: {{ $replicas }}
  {{- if $several }}
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  {{- else }}
  strategy: {type: Recreate}
  {{- end }}
  selector:
    matchLabels: {{ include "tidelane.labels" $part }}
  template:
    metadata:
      labels: {{ include "tidelane.labels" $part }}
    spec:
      serviceAccountName: {{ .Release.Name }}-server
      {{- with .Values.server.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- if $several }}
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {{ include "tidelane.labels" $part }}}
        {{- end }}
      {{- end }}
      {{- include "tidelane.unprivilegedPod" . | nindent 6 }}
      containers:
        - name: server
          {{- include "tidelane.unprivilegedContainer" . | nindent 10 }}
          command:
            - tidelane
            - server
            - --listen=0.0.0.0
            - --advertise-url={{ include "tidelane.url" . }}
            {{- if .Values.tls.enabled }}
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            {{- end }}
          env:
            - {name: TIDELANE_HOME, value: /var/lib/tidelane/server}
            - {name: TIDELANE_CHART, value: {{ toJson $release | quote }}}
            {{- if $several }}
            # By name, so that a pod does not start on a database or a key of its own.
            {{- range list "TIDELANE_DATABASE" "TIDELANE_SECRET_KEY" }}
            - {name: {{ . }}, valueFrom: {secretKeyRef: {name: {{ quote $.Values.server.envSecret }}, key: {{ . }}}}}
            {{- end }}
            {{- end }}
            {{- if .Values.server.logsClaim }}
            - {name: TIDELANE_LOGS, value: /logs}
            {{- end }}
            {{- include "tidelane.extraEnv" . | nindent 12 }}
          {{- with .Values.server.envSecret }}
          envFrom: [{secretRef: {name: {{ quote . }}}}]
          {{- end }}
          ports: [{name: {{ $scheme }}, containerPort: 7420}]
          readinessProbe:
            httpGet: {path: {{ ternary "/healthz" "/readyz" $several }}, port: 7420, scheme: {{ upper $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 6
          livenessProbe:
            httpGet: {path: /healthz, port: 7420, scheme: {{ upper $scheme }}}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson .Values.server.resources }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/tidelane}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.server.logsClaim }}
            - {name: logs, mountPath: /logs}
            {{- end }}
            {{- if .Values.tls.enabled }}
            - {name: tls, mountPath: /tls}
            {{- end }}
            {{- if .Values.server.kubeconfigSecret }}
            - {name: kubeconfigs, mountPath: /etc/tidelane}
            {{- end }}
      volumes:
        {{- with .Values.server.kubeconfigSecret }}
        - {name: kubeconfigs, secret: {secretName: {{ quote . }}}}
        {{- end }}
        - {name: tmp, emptyDir: {}}
        {{- with .Values.server.logsClaim }}
        - {name: logs, persistentVolumeClaim: {claimName: {{ quote . }}}}
        {{- end }}
        {{- if .Values.tls.enabled }}
        - {name: tls, secret: {secretName: {{ .Release.Name }}-server-certificate}}
        {{- end }}
        {{- if $claimed }}
        - {name: state, persistentVolumeClaim: {claimName: {{ .Release.Name }}-server}}
        {{- else }}
        - {name: state, emptyDir: {}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tidelane.metadata" $part | nindent 2 }}
spec:
  {{- $leader := ternary (dict "tidelane.dev/leader" "true") dict $several }}
  selector: {{ merge (include "tidelane.labels" $part | fromYaml) $leader | toJson }}
  ports: [{name: {{ $scheme }}, port: 7420, targetPort: {{ $scheme }}}]
{{- if $several }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "tidelane.metadata" $part | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{ include "tidelane.labels" $part }}
{{- end }}
{{- if $claimed }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "tidelane.metadata" $part | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: {{ quote .Values.server.storage.size }}}}
  {{- with .Values.server.storage.className }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.serviceMonitor.labels }}
spec:
  selector:
    matchLabels: {{ include "tidelane.labels" $part }}
  endpoints:
    - port: {{ $scheme }}
      {{- if .Values.tls.enabled }}
      scheme: https
      tlsConfig:
        ca: { {{- eq (include "tidelane.tlsSource" .) "cert-manager" | ternary "secret" "configMap" }}: {name: {{ .Release.Name }}-ca, key: ca.crt}}
        serverName: {{ .Release.Name }}-server
      {{- end }}
      authorization:
        credentials: {name: {{ quote .Values.serviceMonitor.tokenSecret }}, key: token}
{{- end }}
{{- end }}
