# The whole cluster on one machine, for trying it out: no TLS, and a well-known password.
#   docker compose up --build --scale consumer=3
name: histvault

x-healthcheck: &often
  interval: 5s
  timeout: 10s
  retries: 40

x-histvault: &histvault
  build: {context: ., dockerfile: ops/Dockerfile}
  restart: unless-stopped
  stop_grace_period: 30s
  environment:
    TEMPORAL_ADDRESS: temporal:7233
    AWS_ENDPOINT_URL: http://minio:9000
    AWS_ACCESS_KEY_ID: histvault
    AWS_SECRET_ACCESS_KEY: histvault-local
    HISTVAULT_STORE: s3://histvault
    HISTVAULT_CATALOG: http://opensearch:9200
    HISTVAULT_KAFKA_BROKERS: kafka:19092
  depends_on:
    temporal: {condition: service_healthy}
    kafka: {condition: service_healthy}
    minio: {condition: service_healthy}
    opensearch: {condition: service_healthy}

services:
  producer:
    <<: *histvault
    command: [produce, --all-namespaces]

  consumer:
    <<: *histvault
    command: [consume]
    deploy: {replicas: 2}

  temporal:
    image: temporalio/temporal:1.7.0
    command: [server, start-dev, --ip, 0.0.0.0, --db-filename, /home/temporal/temporal.db]
    ports: ["127.0.0.1:7233:7233", "127.0.0.1:8233:8233"]
    volumes: ["temporal:/home/temporal"]
    healthcheck:
      <<: *often
      test: [CMD, temporal, operator, cluster, health, --address, "127.0.0.1:7233"]

  kafka:
    image: apache/kafka:4.1.2
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INSIDE://:19092,OUTSIDE://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,OUTSIDE://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      <<: *often
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]

  minio:
    build: ops/minio
    command: [server, /data]
    environment:
      MINIO_ROOT_USER: histvault
      MINIO_ROOT_PASSWORD: histvault-local
      MINIO_UPDATE: "off"
    ports: ["127.0.0.1:9000:9000"]
    volumes: ["minio:/data"]
    healthcheck:
      <<: *often
      test: [CMD, curl, -fs, "http://127.0.0.1:9000/minio/health/cluster"]

  opensearch:
    image: opensearchproject/opensearch:3.5.0
    environment:
      discovery.type: single-node
      DISABLE_SECURITY_PLUGIN: "true"
      DISABLE_INSTALL_DEMO_CONFIG: "true"
      OPENSEARCH_JAVA_OPTS: -Xms1g -Xmx1g
    ports: ["127.0.0.1:9200:9200"]
    volumes: ["opensearch:/usr/share/opensearch/data"]
    healthcheck:
      <<: *often
      test: [CMD, curl, -fs, "http://127.0.0.1:9200/_cluster/health?wait_for_status=yellow"]

  dashboards:
    image: opensearchproject/opensearch-dashboards:3.5.0
    environment:
      OPENSEARCH_HOSTS: '["http://opensearch:9200"]'
      DISABLE_SECURITY_DASHBOARDS_PLUGIN: "true"
    ports: ["127.0.0.1:5601:5601"]
    depends_on:
      opensearch: {condition: service_healthy}

  dashboards-import:
    image: curlimages/curl:8.12.1
    volumes: ["./ops/monitoring/dashboards.ndjson:/dashboards.ndjson:ro"]
    command: >-
      --fail --retry 60 --retry-delay 5 --retry-all-errors --header "osd-xsrf: true"
      --form file=@/dashboards.ndjson
      http://dashboards:5601/api/saved_objects/_import?overwrite=true
    depends_on: [dashboards]

volumes:
  temporal:
  kafka:
  minio:
  opensearch:
