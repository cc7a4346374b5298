# From the repository's root: docker build -f deploy/Dockerfile -t triq:0.1.0 .

ARG RUST_IMAGE=docker.io/library/rust:1.95-bookworm
# The client library must have the same major and minor version as the cluster.
ARG FDB_IMAGE=docker.io/foundationdb/foundationdb:7.3.78
# Its C library must be no older than that of RUST_IMAGE. The chart also needs its sh, cat and sleep.
ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim

FROM ${FDB_IMAGE} AS fdb

FROM ${RUST_IMAGE} AS build
# The FoundationDB binding is generated with libclang.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libclang-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=fdb /usr/lib/libfdb_c.so /usr/lib/
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --locked --profile image --features fdb \
    && cp target/image/triq /usr/local/bin/

FROM ${BASE_IMAGE}
LABEL org.opencontainers.image.title="triq" \
      org.opencontainers.image.description="A message broker in which MQTT, Redis and AMQP clients share the same durable queues" \
      org.opencontainers.image.licenses="MIT AND Apache-2.0"
COPY --from=fdb /usr/lib/libfdb_c.so /usr/lib/
COPY --from=build /usr/local/bin/triq /usr/local/bin/
COPY LICENSE /usr/share/doc/triq/
COPY deploy/container.conf /etc/triq/triq.conf
RUN install -d -o 10001 -g 10001 /var/lib/triq
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
ENV TRIQ_CONFIG=/etc/triq/triq.conf
WORKDIR /var/lib/triq
VOLUME /var/lib/triq
EXPOSE 1883 5672 6379 15672 18083
ENTRYPOINT ["/usr/local/bin/triq"]
CMD ["serve"]
