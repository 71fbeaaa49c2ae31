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
      {{- include "tidelane.restartForTls" . | nindent 6 }}
    spec:
      serviceAccountName: {{ .Release.Name }}-gateway
      automountServiceAccountToken: false
      {{- include "tidelane.unprivilegedPod" . | nindent 6 }}
      containers:
        - name: gateway
          {{- include "tidelane.unprivilegedContainer" . | nindent 10 }}
          command:
            - sh
            - -ec
            - |
              {{ include "tidelane.join" . }}
              exec tidelane gateway --listen=0.0.0.0 \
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
          readinessProbe: {tcpSocket: {port: {{ $scheme }}}, periodSeconds: 2}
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
        - {name: ca, configMap: {name: {{ .Release.Name }}-ca}}
        {{- end }}
        {{- if .Values.tls.enabled }}
        - {name: tls, secret: {secretName: {{ .Release.Name }}-gateway-tls}}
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
