# One image for the MLflow server, the Ray head and the workers, since Ray's nodes must match to the patch version.
# The package index's torch carries its own CUDA libraries, and also runs without a GPU.
FROM python:3.11.13-slim-bookworm

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1

# The large libraries come first, so that a change to hpo does not fetch them again.
COPY docker/versions.txt /opt/hpo/versions.txt
RUN pip install --requirement /opt/hpo/versions.txt
COPY pyproject.toml README.md /opt/hpo/
COPY src /opt/hpo/src
RUN pip install --constraint /opt/hpo/versions.txt '/opt/hpo[cluster,server]'

# A new volume takes its owner from the folder that it covers.
RUN useradd --create-home --uid 1000 hpo \
    && install --directory --owner hpo --group hpo /sweeps /artifacts /cache
COPY docker/mlflow-auth.ini docker/ray_bootstrap_config.yaml /home/hpo/
USER 1000
WORKDIR /home/hpo

CMD ["hpo", "--help"]
