PYTHON ?= python3
# Installed before ManiSkill, which would otherwise pull whichever torch is newest.
TORCH ?= torch==2.13.0
TASK := CartPole-v1
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet

.PHONY: train test lint install vulkan test-jax-versions

train: .venv/core.stamp
	$(BIN)/fenv train $(TASK)

test: install
	-@$(MAKE) --no-print-directory vulkan
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/dev.stamp

vulkan: .venv/dev.stamp
	@bash scripts/install-vulkan.sh .venv

test-jax-versions:
	PYTHON=$(PYTHON) bash scripts/test-jax-versions.sh

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fenv needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/core.stamp: pyproject.toml | $(BIN)/python
	$(PIP) --editable .
	touch $@

.venv/dev.stamp: pyproject.toml | $(BIN)/python
	$(PIP) "$(TORCH)"
	$(PIP) --editable ".[dev]"
	touch $@ .venv/core.stamp
