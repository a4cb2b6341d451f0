# A team's service on one machine: PostgreSQL, MLflow, a Ray head and its workers. See docs/compose.md.
#   make .env && docker compose up --detach --wait
name: hpo

x-hpo: &hpo
  build: .
  restart: unless-stopped
  init: true

x-ray-environment: &ray-environment
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?make .env writes it}
  RAY_USAGE_STATS_ENABLED: "0"
  RAY_USAGE_STATS_REPORT_URL: "off"
  HPO_CACHE: /cache

x-health: &health
  interval: 10s
  timeout: 10s
  retries: 6
  start_period: 90s

x-worker: &worker
  <<: *hpo
  # A container sees all of the machine's cores, so each worker is told its share.
  command: ray start --block --address ray-head:6379 --num-cpus ${WORKER_CPUS:-2} --object-store-memory 2000000000
    --dashboard-agent-listen-port 52365
  environment: *ray-environment
  shm_size: 3gb
  volumes:
    - cache:/cache  # For decoded images that do not fit the object store.
  depends_on:
    ray-head: {condition: service_healthy}
  healthcheck:
    <<: *health
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:52365/api/local_raylet_healthz')"]

services:
  postgres:
    image: postgres:15.14-bookworm
    restart: unless-stopped
    environment:
      POSTGRES_DB: mlflow
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?make .env writes it}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      <<: *health
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, mlflow]

  mlflow:
    <<: *hpo
    command: mlflow server --host 0.0.0.0 --port 5000 --workers ${MLFLOW_PROCESSES:-2} --app-name basic-auth
      --backend-store-uri postgresql+psycopg:///mlflow --serve-artifacts --artifacts-destination /artifacts
      --allowed-hosts mlflow:5000,localhost:*,127.0.0.1:*
    environment:
      PGHOST: postgres
      PGPORT: "5432"
      PGUSER: mlflow
      PGPASSWORD: ${POSTGRES_PASSWORD:?make .env writes it}
      MLFLOW_AUTH_CONFIG_PATH: /home/hpo/mlflow-auth.ini
      MLFLOW_AUTH_ADMIN_USERNAME: ${MLFLOW_TRACKING_USERNAME:?make .env writes it}
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_TRACKING_PASSWORD:?make .env writes it}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_FLASK_SERVER_SECRET_KEY:?make .env writes it}
      MLFLOW_DISABLE_TELEMETRY: "true"
      MLFLOW_MODEL_CATALOG_URI: ""
      # These serve MLflow's LLM features.
      MLFLOW_ENABLE_AI_GATEWAY: "false"
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports:
      - 127.0.0.1:5000:5000
    volumes:
      - artifacts:/artifacts
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:5000/health')"]

  # Runs the sweeps' drivers and no trials, so that a trial cannot starve them.
  ray-head:
    <<: *hpo
    command: ray start --block --head --port 6379 --dashboard-host 0.0.0.0 --dashboard-port 8265 --num-cpus 0
      --num-gpus 0 --object-store-memory 2000000000 --disable-usage-stats
    environment:
      <<: *ray-environment
      HPO_OUTPUT: /sweeps
      MLFLOW_TRACKING_URI: http://mlflow:5000
      MLFLOW_TRACKING_USERNAME: ${MLFLOW_TRACKING_USERNAME:?make .env writes it}
      MLFLOW_TRACKING_PASSWORD: ${MLFLOW_TRACKING_PASSWORD:?make .env writes it}
    shm_size: 3gb
    ports:
      - 127.0.0.1:8265:8265
    volumes:
      - sweeps:/sweeps
      - cache:/cache
      - ${IMAGES:-./images}:/images:ro
    depends_on:
      mlflow: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8265/api/gcs_healthz')"]

  ray-worker: *worker

  ray-gpu-worker:
    <<: *worker
    profiles: [gpu]
    # One worker takes all GPUs and cores, and Ray shares them out.
    command: ray start --block --address ray-head:6379 --object-store-memory 2000000000
      --dashboard-agent-listen-port 52365
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

volumes:
  database:
  artifacts:
  sweeps:
  cache:
