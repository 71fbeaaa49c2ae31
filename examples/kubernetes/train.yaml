# An ordinary Job, with one label and one annotation. Its two pods train a layer on noise.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
  namespace: research
  labels: {tidelane.dev/queue: default}
  annotations: {tidelane.dev/gpu-memory: 30GiB}
spec:
  parallelism: 2
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 2
      containers:
        - name: train
          image: pytorch/pytorch
          command:
            - python
            - -uc
            - |
              import torch
              layer = torch.nn.Linear(4096, 4096, device="cuda")
              optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
              for step in range(1_000_000):
                  loss = layer(torch.randn(1024, 4096, device="cuda")).square().mean()
                  optimizer.zero_grad()
                  loss.backward()
                  optimizer.step()
                  print("step", step, "loss", loss.item())
          resources:
            limits: {nvidia.com/gpu: 1}
