{{- $part := list . "gateway" }}
{{- $url := .Values.gateway.url | default (printf "http://%s-gateway.%s.svc:7421" .Release.Name .Release.Namespace) }}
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
      {{- include "tidelane.unprivilegedPod" . | nindent 6 }}
      containers:
        - name: gateway
          {{- include "tidelane.unprivilegedContainer" . | nindent 10 }}
          command:
            - sh
            - -ec
            - |
              {{ include "tidelane.join" . }}
              exec tidelane gateway --listen=0.0.0.0 --advertise-url={{ squote $url }}
          env:
            - {name: TIDELANE_HOME, value: /tmp/tidelane}
            {{- include "tidelane.extraEnv" . | nindent 12 }}
          ports: [{name: http, containerPort: 7421}]
          readinessProbe: {tcpSocket: {port: http}, periodSeconds: 2}
          resources: {{ toJson .Values.gateway.resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: identity, mountPath: /var/run/secrets/tidelane}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {{ include "tidelane.identity" . | indent 10 | trim }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tidelane.metadata" $part | nindent 2 }}
spec:
  type: {{ .Values.gateway.serviceType }}
  selector: {{ include "tidelane.labels" $part }}
  ports: [{name: http, port: 7421, targetPort: http}]
