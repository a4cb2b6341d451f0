PYTHON ?= python3
SWEEP ?= search_spaces/vit.yaml
BIN := .venv/bin

# Packages are installed with the uv on PATH or, if there is none, with one that pip fetches into .venv.
UV := $(if $(shell command -v uv),uv,$(BIN)/uv)
FETCHED_UV := $(filter $(BIN)/uv,$(UV))
INSTALL := $(UV) pip install --python $(BIN)/python $(addprefix --find-links ,$(PIP_FIND_LINKS))
# Trust the system's certificates, as pip does. By default uv trusts only those that it bundles.
export UV_SYSTEM_CERTS ?= true
# uv compiles no bytecode. Unless Python may cache it, every worker process would compile torch and Ray again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint
.DELETE_ON_ERROR:

run: .venv/.for-run
	$(BIN)/python -m hpo run $(SWEEP)

# Three processes keep two cores busy, since many tests wait for servers.
test: .venv/.for-dev
	$(BIN)/python -m pytest -n 3 --dist loadscope --no-loadscope-reorder

lint: .venv/.for-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The secrets of docker-compose.yml. An existing file is left alone.
.env:
	umask 077 && $(PYTHON) docker/new_env.py >$@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "hpo needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv

.venv/.for-run: pyproject.toml | $(BIN)/python $(FETCHED_UV)
	$(INSTALL) --editable .
	@touch $@

.venv/.for-dev: pyproject.toml | $(BIN)/python $(FETCHED_UV)
	$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/.for-run
