# What the cluster serves before Tidelane comes. Nothing in this file knows of Tidelane.
apiVersion: v1
kind: Namespace
metadata: {name: prod}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: vllm, namespace: prod}
spec:
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      enableServiceLinks: false # The Service would set VLLM_PORT, which vLLM reads.
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.32.0
          command: [vllm, serve, Qwen/Qwen3-8B, --gpu-memory-utilization=0.45]
          ports: [{containerPort: 8000}]
          readinessProbe:
            httpGet: {path: /health, port: 8000}
            periodSeconds: 2
            timeoutSeconds: 10
          lifecycle:
            preStop:
              sleep: {seconds: 5} # It serves until the Service has stopped sending it requests.
          resources:
            limits: {nvidia.com/gpu: 1}
---
apiVersion: v1
kind: Service
metadata: {name: vllm, namespace: prod}
spec:
  selector: {app: vllm}
  ports: [{port: 80, targetPort: 8000}]
