# Two gateway replicas, PostgreSQL and nginx. docs/guides/deploy.md says what goes into `.env`.
name: workbridge

x-gateway: &gateway
  build: .
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  # Longer than --drain-timeout-ms, so that open synchronous calls can finish.
  stop_grace_period: 310s
  env_file: .env
  environment:
    WORKBRIDGE_DATABASE_URL: postgresql://workbridge@postgres/workbridge
    PGPASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
  depends_on:
    postgres:
      condition: service_healthy

services:
  gateway-1: *gateway
  gateway-2: *gateway

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: workbridge
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, because the server that sets up a new database listens only on a socket file.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=workbridge]
      interval: 2s
      retries: 30

  proxy:
    image: nginx:1.28
    restart: unless-stopped
    ports:
      - 127.0.0.1:8750:8750
    volumes:
      - ./deploy/nginx.conf:/etc/nginx/conf.d/default.conf:ro
    depends_on:
      gateway-1:
        condition: service_healthy
      gateway-2:
        condition: service_healthy

volumes:
  database:
