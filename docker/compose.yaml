# Run ./make-env once, then `docker compose up --detach --wait`. See docs/deploying.md.

x-locked-down: &locked-down
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-dstackd: &dstackd
  <<: *locked-down
  build: {context: .., dockerfile: docker/Dockerfile}
  init: true
  read_only: true
  tmpfs: [/tmp]
  env_file: .env  # Any other DSTACKD_* setting goes there.
  environment:
    DSTACKD_DATABASE_URL: postgresql://dstackd@postgres:5432/dstackd
    PGPASSWORD: ${POSTGRES_PASSWORD:?run docker/make-env}
    DSTACKD_REDIS_URL: redis://:${REDIS_PASSWORD:?run docker/make-env}@redis:6379/0
    DSTACKD_SECRET_KEY: ${DSTACKD_SECRET_KEY:?run docker/make-env}
    DSTACKD_ADMIN_TOKEN: ${DSTACKD_ADMIN_TOKEN:?run docker/make-env}
  depends_on:
    postgres: {condition: service_healthy}
    redis: {condition: service_healthy}

x-checked: &checked
  interval: 30s
  timeout: 20s
  start_period: 5m  # The first process to start migrates the database, and the others wait for it.

services:
  web:
    <<: *dstackd
    command: [web, --host, 0.0.0.0]
    ports:
      - ${WEB_BIND:-127.0.0.1:3000}:3000  # Plain HTTP, for a TLS proxy on this machine.
      - 3022:3022  # The SSH endpoint, which users must reach.
    healthcheck:
      <<: *checked
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.build_opener(r.ProxyHandler({})).open("http://127.0.0.1:3000/healthcheck")

  worker:
    <<: *dstackd
    command: [worker]
    deploy: {replicas: 2}
    healthcheck:
      <<: *checked
      test: [CMD, dstackd, health, worker]

  beat:
    <<: *dstackd
    command: [beat]
    healthcheck:
      <<: *checked
      test: [CMD, dstackd, health, beat]

  postgres:
    <<: *locked-down
    image: postgres:15
    user: postgres
    command: [postgres, -c, max_connections=200]
    shm_size: 256m
    environment:
      POSTGRES_USER: dstackd
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run docker/make-env}
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      # By TCP: while the image sets a new database up, a passing server answers on the Unix socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, dstackd]
      interval: 5s
      start_period: 1m

  redis:
    <<: *locked-down
    image: redis:7
    user: redis
    read_only: true
    # The password goes in by standard input, since a process list would show an argument.
    command:
      - sh
      - -c
      - |
        exec redis-server - <<END
        port 6379
        requirepass $$REDISCLI_AUTH
        save ""
        maxmemory-policy noeviction
        END
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run docker/make-env}
    healthcheck:
      test: [CMD-SHELL, redis-cli -p 6379 ping | grep -q PONG]
      interval: 5s

volumes:
  database: {}
