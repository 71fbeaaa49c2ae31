# It is kept at uninstall, since users' volume claims are in it.
apiVersion: v1
kind: Namespace
metadata:
  name: {{ .Values.workNamespace }}
  annotations: {helm.sh/resource-policy: keep}
---
# A holder is not preempted for ordinary pods, and preempts none.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ .Release.Name }}-holder
value: 1000000000
preemptionPolicy: Never
---
apiVersion: v1
kind: PodTemplate
metadata:
  name: holder
  namespace: {{ .Values.workNamespace }}
  annotations:
    tidelane.dev/agent-account: {{ include "tidelane.account" (list . "agent") }}
    tidelane.dev/gateway-account: {{ include "tidelane.account" (list . "gateway") }}
template:
  metadata:
    annotations:
      cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
      karpenter.sh/do-not-disrupt: "true"
  spec:
    priorityClassName: {{ .Release.Name }}-holder
    tolerations: {{ toJson .Values.tolerations }}
    terminationGracePeriodSeconds: 1
    automountServiceAccountToken: false
    {{- include "tidelane.unprivilegedPod" . | nindent 4 }}
    containers:
      - name: holder
        {{- include "tidelane.unprivilegedContainer" . | nindent 8 }}
        command: [sh, -c, "trap exit TERM; sleep 2147483647 & wait"]
---
apiVersion: v1
kind: PodTemplate
metadata:
  name: work
  namespace: {{ .Values.workNamespace }}
  annotations:
    tidelane.dev/host-paths: {{ join "," .Values.work.hostPaths | quote }}
    tidelane.dev/gpu-delivery: {{ empty (include "tidelane.byKubelet" .) | ternary "variable" "kubelet" }}
    tidelane.dev/intercept-ports: {{ include "tidelane.interceptPorts" . | quote }}
    tidelane.dev/controller-gangs: {{ include "tidelane.switch" (list . .Values.controllerGangs "tidelane.dev/controller-gangs") | quote }}
    tidelane.dev/controls: {{ .Values.agent.stateFolder }}/controls
template:
  metadata:
    labels: {app.kubernetes.io/managed-by: tidelane}
    annotations: {{ toJson .Values.work.annotations }}
  spec:
    {{- include "tidelane.pullSecrets" . | nindent 4 }}
    automountServiceAccountToken: false
    enableServiceLinks: false
    {{- with .Values.runtimeClassName }}
    runtimeClassName: {{ quote . }}
    {{- end }}
    {{- if .Values.work.hostNetwork }}
    hostNetwork: true
    dnsPolicy: ClusterFirstWithHostNet
    {{- end }}
    containers:
      - name: main
        image: {{ .Values.work.image | default (include "tidelane.image" .) }}
        imagePullPolicy: {{ .Values.image.pullPolicy }}
        securityContext: {{ toJson .Values.work.securityContext }}
---
# Gives the members of a gang names by which to find each other.
apiVersion: v1
kind: Service
metadata:
  name: gang
  namespace: {{ .Values.workNamespace }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/managed-by: tidelane}
