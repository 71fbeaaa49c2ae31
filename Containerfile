# One image for the server, the gateway, the agent and the webhook: podman build -t tidelane .
ARG PYTHON=python:3.12-slim

FROM ${PYTHON} AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY examples examples
COPY src src
RUN python -m venv /opt/tidelane \
 && /opt/tidelane/bin/pip install --no-cache-dir --constraint constraints.txt ".[all]"

FROM ${PYTHON}
COPY --from=build /opt/tidelane /opt/tidelane
# The agent diverts a serving pod's port with nft.
RUN apt-get update && apt-get install -y --no-install-recommends nftables && rm -r /var/lib/apt/lists
# The group is root's because OpenShift runs an image as any user of that group.
RUN useradd --uid 10001 --gid 0 --no-create-home tidelane \
 && install -d -o tidelane -g 0 -m 770 /var/lib/tidelane
ENV PATH=/opt/tidelane/bin:$PATH TIDELANE_HOME=/var/lib/tidelane
# Where GKE mounts the driver's libraries.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001
ENTRYPOINT ["tidelane"]
CMD ["--help"]
