{{- if include "tidelane.byKubelet" . }}
{{- $part := list . "device-plugin" }}
# Apart from the agent, because the agent's own pod gets its view of the GPUs from it.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "tidelane.metadata" $part | nindent 2 }}
spec:
  selector:
    matchLabels: {{ include "tidelane.labels" $part }}
  template:
    metadata:
      labels: {{ include "tidelane.labels" $part }}
    spec:
      serviceAccountName: {{ .Release.Name }}-agent
      {{- include "tidelane.pullSecrets" . | nindent 6 }}
      nodeSelector: {tidelane.dev/pool: {{ quote .Values.pool.name }}}
      tolerations: [{operator: Exists}]
      priorityClassName: {{ quote .Values.agent.priorityClassName }}
      enableServiceLinks: false
      securityContext:
        runAsUser: 0
        seccompProfile: {type: RuntimeDefault}
        seLinuxOptions: {type: spc_t}
      containers:
        - name: device-plugin
          image: {{ include "tidelane.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - tidelane
            - kubernetes
            - device-plugin
            - --node=$(NODE)
            - --pool={{ .Values.pool.name }}
            - --namespace={{ .Values.workNamespace }}
            - --agent-namespace={{ .Release.Namespace }}
          env:
            - {name: TIDELANE_HOME, value: /node/state}
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- include "tidelane.extraEnv" . | nindent 12 }}
          resources: {requests: {cpu: 20m, memory: 96Mi}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /node/state}
            - {name: plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources}
      volumes:
        - {name: state, hostPath: {path: {{ quote .Values.agent.stateFolder }}, type: DirectoryOrCreate}}
        # The kubelet keeps this one here whatever its root is.
        - {name: plugins, hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}}
        - name: pod-resources
          hostPath: {path: {{ (.Values.devicePlugin).kubeletRoot | default "/var/lib/kubelet" }}/pod-resources, type: Directory}
{{- end }}
