# Two MySQL servers for trying schema.yaml, whose opening comment gives the variables that point at them.
# `docker compose --profile replica up` adds a replica of dn1; docs/replicas.md says how to list it.
# The password is public, so the ports are published on loopback only.
name: shardsql

x-datanode: &datanode
  image: mysql:8.4
  environment:
    MYSQL_ROOT_PASSWORD: shardsql
  healthcheck:
    # Over TCP, because the image's first-run server answers on its socket before it is ready.
    test: [CMD, mysqladmin, ping, --host=127.0.0.1, --silent]
    interval: 2s
    retries: 60

services:
  dn1:
    <<: *datanode
    command: [--server-id=1, --gtid-mode=ON, --enforce-gtid-consistency]
    ports: ["127.0.0.1:33061:3306"]
    volumes: ["dn1:/var/lib/mysql"]
  dn2:
    <<: *datanode
    ports: ["127.0.0.1:33062:3306"]
    volumes: ["dn2:/var/lib/mysql"]
  dn1b:
    <<: *datanode
    profiles: [replica]
    depends_on: {dn1: {condition: service_healthy}}
    command: [--server-id=11, --gtid-mode=ON, --enforce-gtid-consistency, --relay-log=relay]
    environment:
      MYSQL_ROOT_PASSWORD: shardsql
      # The time zones arrive from dn1. Loading them here would give the replica transactions of its own.
      MYSQL_INITDB_SKIP_TZINFO: "yes"
    configs: [{source: follow-dn1, target: /docker-entrypoint-initdb.d/follow-dn1.sql}]
    ports: ["127.0.0.1:33063:3306"]
    volumes: ["dn1b:/var/lib/mysql"]

configs:
  follow-dn1:
    content: |
      CHANGE REPLICATION SOURCE TO SOURCE_HOST = 'dn1', SOURCE_USER = 'root', SOURCE_PASSWORD = 'shardsql',
        SOURCE_AUTO_POSITION = 1, GET_SOURCE_PUBLIC_KEY = 1;
      SET PERSIST_ONLY super_read_only = ON;

volumes:
  dn1:
  dn2:
  dn1b:
