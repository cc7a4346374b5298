# Three nodes on one FoundationDB process, with Prometheus. It is for trying a cluster: the store has no redundancy.
#
#   export TRIQ_ADMIN_PASSWORD=... TRIQ_MONITOR_PASSWORD=...
#   docker compose -f deploy/compose/compose.yaml up --build
name: triq

x-fdb-image: &fdb-image docker.io/foundationdb/foundationdb:7.3.78

x-node: &node
  build:
    context: ../..
    dockerfile: deploy/Dockerfile
  read_only: true
  cap_drop: [ALL]
  mem_limit: 1g
  restart: unless-stopped
  stop_grace_period: 40s
  environment:
    TRIQ_ADMIN__PASSWORD: ${TRIQ_ADMIN_PASSWORD:?is the password of the user admin}
    TRIQ_MONITOR__PASSWORD: ${TRIQ_MONITOR_PASSWORD:?is the password that Prometheus signs in with}
    TRIQ_MONITOR__RESET: "true"
  # The client writes to this file only when the coordinators change, and here they never do.
  volumes: ["./fdb.cluster:/etc/foundationdb/fdb.cluster:ro"]
  depends_on:
    fdb-configure:
      condition: service_completed_successfully

services:
  fdb:
    image: *fdb-image
    restart: unless-stopped
    environment:
      FDB_CLUSTER_FILE_CONTENTS: triq:compose@fdb:4500
    volumes: ["fdb:/var/fdb/data"]

  # Makes the database, or else checks that the one from an earlier run answers.
  fdb-configure:
    image: *fdb-image
    depends_on: [fdb]
    environment:
      FDB_CLUSTER_FILE: /etc/foundationdb/fdb.cluster
    volumes: ["./fdb.cluster:/etc/foundationdb/fdb.cluster:ro"]
    entrypoint: [sh, -c]
    command: ["fdbcli --timeout 60 --exec 'configure new single ssd' || fdbcli --timeout 60 --exec 'get triq'"]

  triq-1:
    <<: *node
    command: [serve, --fdb-cluster-file, /etc/foundationdb/fdb.cluster, --cluster, "triq-1:7883"]
    ports: ["127.0.0.1:1883:1883", "127.0.0.1:6379:6379", "127.0.0.1:5672:5672", "127.0.0.1:18083:18083"]

  triq-2:
    <<: *node
    command: [serve, --fdb-cluster-file, /etc/foundationdb/fdb.cluster, --cluster, "triq-2:7883"]
    ports: ["127.0.0.1:1884:1883", "127.0.0.1:6380:6379", "127.0.0.1:5673:5672", "127.0.0.1:18084:18083"]

  triq-3:
    <<: *node
    command: [serve, --fdb-cluster-file, /etc/foundationdb/fdb.cluster, --cluster, "triq-3:7883"]
    ports: ["127.0.0.1:1885:1883", "127.0.0.1:6381:6379", "127.0.0.1:5674:5672", "127.0.0.1:18085:18083"]

  prometheus:
    image: docker.io/prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    secrets: [monitor-password]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../helm/triq/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro

secrets:
  monitor-password:
    environment: TRIQ_MONITOR_PASSWORD

volumes:
  fdb:
