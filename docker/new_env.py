"""Prints a .env file with fresh secrets. `make .env` runs this."""

import secrets

print("# The secrets of docker-compose.yml. Keep a copy: the volumes remember the passwords that they began with.")
for name in ("POSTGRES_PASSWORD", "MLFLOW_FLASK_SERVER_SECRET_KEY", "MLFLOW_TRACKING_PASSWORD", "RAY_AUTH_TOKEN"):
    print(f"{name}={secrets.token_hex(32)}")
print("MLFLOW_TRACKING_USERNAME=admin")
print("MLFLOW_TRACKING_URI=http://127.0.0.1:5000")
