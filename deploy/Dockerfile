# One image for every service and the agent. Jobs run inside the agent's container, so for real work
# build on this image and add what they need.
FROM python:3.11-slim

COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src && rm -rf /src

# A new named volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home hostler \
    && install -d -o hostler -g hostler -m 700 \
        /secrets/gateway /secrets/service /secrets/agent /secrets/nats /var/lib/hostler /checkpoints
COPY deploy/hostler.toml /etc/hostler.toml

USER hostler
WORKDIR /tmp
CMD ["hostler", "--help"]
