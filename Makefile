PYTHON ?= python3
SWEEP ?= search_spaces/vit.yaml
BIN := .venv/bin

.PHONY: run test lint
.DELETE_ON_ERROR:

run: .venv/.for-run
	$(BIN)/python -m hpo run $(SWEEP)

test: .venv/.for-dev
	$(BIN)/python -m pytest -n 2 --dist loadscope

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

.venv/.for-run: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	@touch $@

.venv/.for-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[dev]'
	@touch $@ .venv/.for-run
