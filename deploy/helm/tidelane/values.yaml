image:
  repository: tidelane  # Build the Containerfile, and push it where your nodes can pull it.
  tag: ""               # The default is the chart's version.
  pullPolicy: IfNotPresent
  pullSecrets: []       # Names of Secrets, needed in both the release's and the work namespace.

pool:
  # Nodes and namespaces opt in with the label tidelane.dev/pool=NAME.
  name: kubernetes
  nodePrefix: ""
  # More fields of the pool's spec, such as nodes, reserve, price and idle_timeout.
  spec: {}

# Holders and the pods of Tidelane specs go here. Let nobody else create pods in it.
workNamespace: tidelane-work

# The taints that a node may have and still be borrowed.
tolerations:
  - {key: nvidia.com/gpu, operator: Exists}

# How a pod gets its GPUs. "kubelet": through the platform's device plug-in, and single GPUs are
# borrowed. "variable": by NVIDIA_VISIBLE_DEVICES, and whole nodes are borrowed. The default is
# "kubelet", or "variable" with agent.emulateGpus. `helm upgrade` keeps what is installed.
gpuDelivery: ""

# Whether the pods of a LeaderWorkerSet, a JobSet or a PyTorchJob start as gangs with no annotation.
# The default is true. `helm upgrade` keeps what is installed.
controllerGangs: null

devicePlugin:
  # The kubelet's --root-dir, which holds its pod-resources socket.
  kubeletRoot: /var/lib/kubelet

# Set it if ordinary GPU pods need one in this cluster. It is then usually "nvidia".
runtimeClassName: ""

# Leaves user ids to OpenShift, and lets the agent use its privileged SCC.
openshift: false

# Queues, grants, policies and budgets can be Kubernetes objects in the server's cluster.
customResources: true

# For every program but the webhook.
extraEnv: []

tls:
  # The server and the gateway speak HTTPS. The webhook always does.
  enabled: true
  # So do the agents, each with a certificate of its own that callers pin.
  agents: true
  # Who makes the other certificates: "job" for the chart's own, "cert-manager", or "secrets" for you.
  source: job
  # For cert-manager, such as {kind: ClusterIssuer, name: corporate}. The default is a new authority.
  issuerRef: {}
  # For secrets: the PEM certificate of their authority.
  ca: ""
  # Names and addresses for the certificates, beside the Services, loopback, and the two `url`s.
  hosts: []

server:
  # False for a further cluster, whose pool belongs to the server at `url`.
  enabled: true
  # More than one need PostgreSQL, by `envSecret`. One leads, and the others stand by.
  replicas: 1
  priorityClassName: ""
  # A ReadWriteMany claim for workloads' logs, which several servers otherwise each keep apart.
  logsClaim: ""
  # How agents and gateways reach the server. The default is its Service.
  url: ""
  # PEM certificates by which they check that `url`. The default is the chart's own authority if it
  # runs the server with TLS, and otherwise the system's.
  ca: ""
  # The state folder's volume, which outlives the release. With size "", or several
  # servers, it is an emptyDir.
  storage: {size: 10Gi, className: ""}
  # A Secret whose keys become variables, such as TIDELANE_DATABASE and TIDELANE_SECRET_KEY.
  envSecret: ""
  # A Secret whose keys become files in /etc/tidelane: the kubeconfigs of further clusters.
  kubeconfigSecret: ""
  resources:
    requests: {cpu: 500m, memory: 512Mi}

gateway:
  replicas: 2
  # Processes in each pod. Request a core and 128Mi for each.
  workers: 1
  # A pod that is stopped serves on until its Service has dropped it, then finishes its streams.
  shutdownDelaySeconds: 5
  drainSeconds: 900
  # How callers reach it. The default is its Service.
  url: ""
  serviceType: ClusterIP
  resources:
    requests: {cpu: 250m, memory: 128Mi}

webhook:
  replicas: 2
  resources:
    requests: {cpu: 50m, memory: 96Mi}

agent:
  stateFolder: /var/lib/tidelane
  # Where this class needs a ResourceQuota, as on GKE, add one to the namespace or name another.
  priorityClassName: system-node-critical
  # Such as H100:8, to try Tidelane on nodes that offer nvidia.com/gpu and have none.
  emulateGpus: ""
  # For pods with tidelane.dev/port. It adds SYS_ADMIN and NET_ADMIN, to enter their networks.
  # The default is true. `helm upgrade` keeps what is installed.
  interceptPorts: null
  # For nodes that the GPU Operator has given to virtual machines, which have no GPU driver.
  vmOnlyNodes: false
  resources:
    requests: {cpu: 100m, memory: 128Mi}

# The pods of Tidelane specs.
work:
  image: ""         # For specs that name none. The default is Tidelane's own.
  hostPaths: []     # The folders of a node that `volumes` may mount.
  annotations: {}   # Such as k8s.v1.cni.cncf.io/networks, for an RDMA network.
  hostNetwork: false
  securityContext:  # RDMA needs `capabilities: {add: [IPC_LOCK]}`.
    allowPrivilegeEscalation: false

serviceMonitor:
  enabled: false
  # A Secret whose key "token" is from `tidelane token create --user prometheus --role viewer`.
  tokenSecret: tidelane-metrics
  labels: {}
