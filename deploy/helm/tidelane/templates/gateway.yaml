{{- $part := list . "gateway" }}
{{- $scheme := include "tidelane.scheme" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tidelane.metadata" $part | nindent 2 }}
spec:
  replicas: {{ .Values.gateway.replicas }}
  selector:
    matchLabels: {{ include "tidelane.labels" $part }}
  template:
    metadata:
      labels: {{ include "tidelane.labels" $part }}
    spec:
      serviceAccountName: {{ .Release.Name }}-gateway
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add .Values.gateway.shutdownDelaySeconds .Values.gateway.drainSeconds 10 }}
      {{- include "tidelane.unprivilegedPod" . | nindent 6 }}
      containers:
        - name: gateway
          {{- include "tidelane.unprivilegedContainer" . | nindent 10 }}
          command:
            - sh
            - -ec
            - |
              {{ include "tidelane.join" . }}
              exec tidelane gateway --listen=0.0.0.0 --workers={{ .Values.gateway.workers | default 1 }} \
                --shutdown-delay={{ int .Values.gateway.shutdownDelaySeconds }}s \
                --drain-timeout={{ int .Values.gateway.drainSeconds }}s \
                {{- if .Values.tls.enabled }}
                --tls-cert=/tls/tls.crt --tls-key=/tls/tls.key \
                {{- end }}
                --advertise-url={{ include "tidelane.gatewayUrl" . | squote }}
          env:
            - {name: TIDELANE_HOME, value: /tmp/tidelane}
            {{- with include "tidelane.caFile" . }}
            - {name: TIDELANE_CA_FILE, value: {{ . }}}
            {{- end }}
            {{- include "tidelane.extraEnv" . | nindent 12 }}
          ports: [{name: {{ $scheme }}, containerPort: 7421}]
          readinessProbe:
            httpGet: {path: /readyz, port: {{ $scheme }}, scheme: {{ upper $scheme }}}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: {{ $scheme }}, scheme: {{ upper $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 6
          # Nothing listens until the pod has joined, which takes as long as the server is away.
          startupProbe: {tcpSocket: {port: {{ $scheme }}}, periodSeconds: 2, failureThreshold: 300}
          resources: {{ toJson .Values.gateway.resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: identity, mountPath: /var/run/secrets/tidelane}
            {{- if include "tidelane.caFile" . }}
            - {name: ca, mountPath: /var/run/tidelane-ca}
            {{- end }}
            {{- if .Values.tls.enabled }}
            - {name: tls, mountPath: /tls}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {{ include "tidelane.identity" . | indent 10 | trim }}
        {{- if include "tidelane.caFile" . }}
        - {{ include "tidelane.caVolume" . }}
        {{- end }}
        {{- if .Values.tls.enabled }}
        - {name: tls, secret: {secretName: {{ .Release.Name }}-gateway-certificate}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tidelane.metadata" $part | nindent 2 }}
spec:
  type: {{ .Values.gateway.serviceType }}
  selector: {{ include "tidelane.labels" $part }}
  ports: [{name: {{ $scheme }}, port: 7421, targetPort: {{ $scheme }}}]
