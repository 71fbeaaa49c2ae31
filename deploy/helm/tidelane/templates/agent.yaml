{{- define "tidelane.agentContainer" -}}
image: {{ include "tidelane.image" . }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
volumeMounts:
  # At the node's own path, because the kubelet follows links that the agent makes in it.
  - {name: state, mountPath: {{ quote .Values.agent.stateFolder }}}
  - {name: cgroups, mountPath: /node/cgroups, readOnly: true}
  - {name: pod-logs, mountPath: /node/pod-logs, readOnly: true}
  - {name: identity, mountPath: /var/run/secrets/tidelane}
  {{- if include "tidelane.caFile" . }}
  - {name: ca, mountPath: /var/run/tidelane-ca}
  {{- end }}
{{- end }}
{{- $root := . }}
{{- range $vmOnly := .Values.agent.vmOnlyNodes | default false | ternary (list false true) (list false) }}
{{- with $root }}
{{- $part := list . ($vmOnly | ternary "vm-agent" "agent") }}
{{- $byKubelet := and (not $vmOnly) (include "tidelane.byKubelet" .) }}
---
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
      annotations: {tidelane.dev/devices: all}
    spec:
      serviceAccountName: {{ .Release.Name }}-agent
      {{- include "tidelane.pullSecrets" . | nindent 6 }}
      nodeSelector: {tidelane.dev/pool: {{ quote .Values.pool.name }}}
      # It keeps the driver open, so it leaves while the GPU Operator replaces that.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: nvidia.com/gpu.deploy.device-plugin, operator: NotIn, values: [paused-for-driver-upgrade]}
                  {{- if .Values.agent.vmOnlyNodes }}
                  - {key: nvidia.com/gpu.workload.config, operator: {{ $vmOnly | ternary "In" "NotIn" }}, values: [vm-passthrough, vm-vgpu]}
                  {{- end }}
      tolerations: [{operator: Exists}]  # A node that is tainted later still has pods to look after.
      priorityClassName: {{ quote .Values.agent.priorityClassName }}
      {{- with and (not $vmOnly) .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      hostPID: true
      {{- if .Values.work.hostNetwork }}
      hostNetwork: true  # Gangs meet at the address of their first member's agent.
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      enableServiceLinks: false
      securityContext:
        runAsUser: 0
        seccompProfile: {type: RuntimeDefault}
        # The default profiles forbid signals to other containers.
        appArmorProfile: {type: Unconfined}
        seLinuxOptions: {type: spc_t}
      containers:
        - name: agent
          {{- include "tidelane.agentContainer" . | nindent 10 }}
          command:
            - sh
            - -ec
            - |
              {{ include "tidelane.join" . }}
              case $POD_IP in *:*) listen=:: host="[$POD_IP]" ;; *) listen=0.0.0.0 host=$POD_IP ;; esac
              exec tidelane kubernetes agent --node="$NODE" --pool={{ squote .Values.pool.name }} \
                --node-prefix={{ squote .Values.pool.nodePrefix }} --namespace={{ .Values.workNamespace }} \
                {{- if $vmOnly }}
                --no-gpus \
                {{- else if .Values.agent.emulateGpus }}
                --emulate-gpus={{ squote .Values.agent.emulateGpus }} \
                {{- end }}
                {{- if $byKubelet }}
                --by-kubelet \
                {{- end }}
                --cgroups=/node/cgroups --pod-logs=/node/pod-logs \
                --listen=$listen --port=7422 {{ if and .Values.tls.enabled .Values.tls.agents -}}
                --tls --advertise-url="https://$host:7422"
                {{- else -}}
                --advertise-url="http://$host:7422"
                {{- end }}
          env:
            - {name: TIDELANE_HOME, value: {{ quote .Values.agent.stateFolder }}}
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- if not (or $byKubelet $vmOnly) }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            {{- end }}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
            {{- with include "tidelane.caFile" . }}
            - {name: TIDELANE_CA_FILE, value: {{ . }}}
            {{- end }}
            {{- include "tidelane.extraEnv" . | nindent 12 }}
          ports: [{name: proxy, containerPort: 7422}]
          readinessProbe: {tcpSocket: {port: proxy}, periodSeconds: 5}
          {{- $slot := empty $byKubelet | ternary dict (dict "limits" (dict "tidelane.dev/gpu" 1)) }}
          resources: {{ merge $slot .Values.agent.resources | toJson }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [KILL, SYS_PTRACE{{ if eq (include "tidelane.interceptPorts" .) "true" }}, SYS_ADMIN, NET_ADMIN{{ end }}]}
        - name: guard
          {{- include "tidelane.agentContainer" . | nindent 10 }}
          command: [tidelane, kubernetes, guard]
          env:
            - {name: TIDELANE_HOME, value: {{ quote .Values.agent.stateFolder }}}
          resources: {requests: {cpu: 10m, memory: 64Mi}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [KILL]}
      volumes:
        - {name: state, hostPath: {path: {{ quote .Values.agent.stateFolder }}, type: DirectoryOrCreate}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: pod-logs, hostPath: {path: /var/log/pods, type: Directory}}
        - {{ include "tidelane.identity" . | indent 10 | trim }}
        {{- if include "tidelane.caFile" . }}
        - {{ include "tidelane.caVolume" . }}
        {{- end }}
{{- end }}
{{- end }}
