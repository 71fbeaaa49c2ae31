{{- if .Values.server.enabled }}
{{- $part := list . "server" }}
{{- $scheme := include "tidelane.scheme" . }}
{{- $given := dict "type" "pool" "name" .Values.pool.name "provider" "kubernetes" "namespace" .Values.workNamespace "node_prefix" .Values.pool.nodePrefix }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tidelane.metadata" $part | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{ include "tidelane.labels" $part }}
  template:
    metadata:
      labels: {{ include "tidelane.labels" $part }}
      {{- include "tidelane.restartForTls" . | nindent 6 }}
    spec:
      serviceAccountName: {{ .Release.Name }}-server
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
            - {name: POOL_SPEC, value: {{ merge $given .Values.pool.spec | toJson | quote }}}
            {{- include "tidelane.extraEnv" . | nindent 12 }}
          {{- with .Values.server.envSecret }}
          envFrom: [{secretRef: {name: {{ quote . }}}}]
          {{- end }}
          lifecycle:
            postStart:
              exec:
                command:
                  - sh
                  - -c
                  - |
                    # The Service leads here only once this hook is over.
                    export TIDELANE_URL={{ $scheme }}://127.0.0.1:7420 TIDELANE_TOKEN
                    {{- if .Values.tls.enabled }}
                    export TIDELANE_CA_FILE=/tls/tls.crt
                    {{- end }}
                    while sleep 1; do
                      TIDELANE_TOKEN=$(grep -o 'tl_[A-Za-z0-9_-]*' "$TIDELANE_HOME/client.json") || continue
                      echo "$POOL_SPEC" | tidelane apply -f - && exit
                      [ $? != 2 ] || exit 2  # The spec is refused, and waiting will not mend that.
                    done
          ports: [{name: {{ $scheme }}, containerPort: 7420}]
          readinessProbe:
            httpGet: {path: /readyz, port: 7420, scheme: {{ upper $scheme }}}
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
        {{- if .Values.tls.enabled }}
        - {name: tls, secret: {secretName: {{ .Release.Name }}-server-tls}}
        {{- end }}
        {{- if .Values.server.storage.size }}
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
  selector: {{ include "tidelane.labels" $part }}
  ports: [{name: {{ $scheme }}, port: 7420, targetPort: {{ $scheme }}}]
{{- if .Values.server.storage.size }}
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
        ca: {configMap: {name: {{ .Release.Name }}-ca, key: ca.crt}}
        serverName: {{ .Release.Name }}-server
      {{- end }}
      authorization:
        credentials: {name: {{ quote .Values.serviceMonitor.tokenSecret }}, key: token}
{{- end }}
{{- end }}
