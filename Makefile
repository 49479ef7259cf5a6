# Packages are installed uncompiled. Without cached bytecode, every new process would compile JAX and torch again.
unexport PYTHONDONTWRITEBYTECODE
PYTHON ?= python3
# For an environment without torch. Installed first, and by pip: ManiSkill would otherwise pull whichever is newest.
TORCH ?= torch==2.13.0
DEVICE ?= cuda
# cuda13, or cuda12 if .venv already has that, where a GPU's driver can run it. `make train CUDA=` does without.
CUDA := $(shell $(or $(wildcard .venv/bin/python),$(PYTHON) -S) fenv/diagnostics/nvidia.py 2>/dev/null)
JAX ?= jax$(CUDA:%=[%])
EXTRAS ?= all
TASK := CartPole-v1
BIN := .venv/bin
PIP := -m pip install --quiet --no-compile
UV := .venv-uv/stamp
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --ignore tests/gpu
PASSED := .venv/passed-tests.txt
INSTALL := bash scripts/pip-install.sh
COLAB = .venv-uv/bin/python scripts/colab.py $(PACKAGES:%=--packages %) $(if $(SMALL),--small)
# What Isaac Lab needs to run on Newton. Its own list would bring Python 3.12 and a CUDA torch.
NEWTON := "newton[sim]==1.6.1" warp-lang==1.17.0 usd-exchange==3.0.1 newton-usd-schemas \
	lazy_loader prettytable hydra-core rich

.PHONY: train test test-all lint docs install vulkan old-gym isaac bench notebooks
.PHONY: test-isaac test-gpu test-release test-jax-versions test-install test-extras test-colab

train: .venv/$(if $(CUDA),cuda,core).stamp
	$(BIN)/fenv train $(TASK)

# CI is unset because a test that needs an extra may skip here. `test-all` runs it.
test: .venv/test.stamp
	CI= $(PYTEST) -m "not slow and not simulator" --save-passed=$(PASSED)

test-all: test
	@$(MAKE) --no-print-directory install
	-@$(MAKE) --no-print-directory vulkan
	-@$(MAKE) --no-print-directory old-gym
	$(PYTEST) -m "not isaac" --deselect-passed=$(PASSED)
	@$(MAKE) --no-print-directory test-gpu PYTHON=$(BIN)/python DEVICE=cpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The site is build/docs/index.html.
docs: .venv/docs.stamp
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs build/docs

install: .venv/dev.stamp

vulkan: .venv/dev.stamp
	@bash scripts/install-vulkan.sh .venv

old-gym: .venv-gym-0.19/stamp .venv-gym-0.23/stamp

isaac: .venv-isaac/stamp

# Only the files that mention Isaac are collected, since others import simulators that are not there.
test-isaac: isaac
	.venv-isaac/bin/pytest -p no:cacheprovider -m isaac $$(grep -rli --include='test_*.py' isaac tests)

# It installs nothing. Unless PYTHON is given, it prefers the environment that `make install` built.
test-gpu:
	bash scripts/test-gpu.sh "$(if $(and $(filter file,$(origin PYTHON)),$(wildcard .venv/dev.stamp)),$(BIN)/python,$(PYTHON))" "$(DEVICE)"

# What CI leaves out: the range of JAX versions, and installing as a user would.
test-release: test-jax-versions test-install test-colab

test-jax-versions: $(UV)
	PYTHON=$(PYTHON) bash scripts/test-jax-versions.sh

test-install: $(UV)
	bash scripts/test-install.sh

# `make test-extras EXTRAS="brax sb3" VERSION=3.12` tries some, on another Python.
test-extras: $(UV)
	bash scripts/test-install.sh $(EXTRAS)

# Whether pip would replace what Colab has. Here and below, PACKAGES=FILE takes a whole `pip freeze`. SMALL=1 is quick.
test-colab: $(UV)
	$(COLAB) resolve

# Runs the notebooks from a wheel in a stand-in for Colab, and stores their outputs.
notebooks: $(UV) vulkan
	$(COLAB) run

# `make bench BENCHMARKS="small wide"` runs some.
bench: install vulkan isaac .venv-rejax/stamp .venv-brax/stamp .venv-sbx/stamp
	for venv in .venv .venv-isaac; do $(INSTALL) $$venv "$(JAX)"; done
	$(BIN)/python -m benchmarks.speed --out build/bench $(BENCHMARKS)

.venv/bin/python .venv-uv/bin/python .venv-isaac/bin/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fenv needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(@:/bin/python=)

$(UV): | .venv-uv/bin/python
	.venv-uv/bin/python $(PIP) uv
	touch $@

.venv/core.stamp: pyproject.toml | $(BIN)/python $(UV)
	$(INSTALL) .venv --editable .
	touch $@

.venv/cuda.stamp: pyproject.toml | $(BIN)/python $(UV)
	@echo "Found an NVIDIA GPU. Installing JAX with CUDA, which is a large download."
	$(INSTALL) .venv "$(JAX)" --editable .
	touch $@ .venv/core.stamp

.venv/test.stamp: pyproject.toml | $(BIN)/python $(UV)
	$(INSTALL) .venv --editable ".[test]"
	touch $@ .venv/core.stamp

.venv/docs.stamp: pyproject.toml | $(BIN)/python $(UV)
	$(INSTALL) .venv --editable ".[docs]"
	touch $@ .venv/core.stamp

.venv/dev.stamp: pyproject.toml | $(BIN)/python $(UV)
	$(BIN)/python -m pip show torch >/dev/null 2>&1 || $(BIN)/python $(PIP) "$(TORCH)"
	$(INSTALL) .venv "$(JAX)" --editable ".[dev]"
	$(INSTALL) .venv --no-deps mani_skill==3.0.1 gymnax==1.1.0
	touch $@ .venv/core.stamp .venv/test.stamp .venv/docs.stamp

.venv-isaac/stamp: pyproject.toml | .venv-isaac/bin/python $(UV)
	.venv-isaac/bin/python $(PIP) "$(TORCH)"
	$(INSTALL) .venv-isaac "$(TORCH)" "$(JAX)" $(NEWTON) --editable ".[test]"
	.venv-isaac/bin/python $(PIP) --no-deps --ignore-requires-python isaaclab==3.0.0
	touch $@

# Rejax crashes with gymnax 1.x. It gets the JAX that fenv has.
.venv-rejax/stamp: .venv/dev.stamp
	$(PYTHON) -m venv --without-pip $(@D)
	$(INSTALL) $(@D) rejax==0.1.3 gymnax==0.0.9 "$(JAX)==$$($(BIN)/python -c 'import jax; print(jax.__version__)')"
	touch $@

.venv-sbx/stamp: | $(UV)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) "$(TORCH)"
	$(INSTALL) $(@D) "$(TORCH)" sbx-rl "gymnasium[mujoco]" "$(JAX)"
	touch $@

# Brax's PPO calls a function that JAX 0.10 dropped.
.venv-brax/stamp: | $(UV)
	$(PYTHON) -m venv --without-pip $(@D)
	$(INSTALL) $(@D) brax==0.14.2 "mujoco<4.1" gymnax==0.0.9 six "$(JAX)==0.9.2"
	touch $@

.venv-gym-0.23/stamp: | $(UV)
	python=$$(bash scripts/find-python.sh 3.8) && "$$python" -m venv --without-pip $(@D)
	$(INSTALL) $(@D) gym==0.23.1 pygame==2.1.0
	touch $@

# Newer tools refuse this release's metadata.
.venv-gym-0.19/stamp:
	python=$$(bash scripts/find-python.sh 3.8) && "$$python" -m venv $(@D)
	$(@D)/bin/python $(PIP) pip==24.0 setuptools==65.5.0 wheel==0.38.4
	$(@D)/bin/python $(PIP) --no-build-isolation gym==0.19.0
	touch $@
