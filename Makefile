PYTHON ?= python3
OLDEST ?= 3.11
NEWEST ?= 3.13
SEED ?= $(shell date +%s)
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: train test test-all test-thorough test-installs lint docs bench

train: .venv/.installed
	$(BIN)/trl-trading train $(ARGS)

test: lint
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

# Its last line runs the property tests on new examples, and shows the seed. SEED=N repeats them.
test-all: test .venv/.installed-extras
	$(BIN)/pytest -n 2 --dist worksteal -m "slow and not thorough"
	$(BIN)/pytest -n 2 -m hypothesis --hypothesis-profile=random --hypothesis-seed=$(SEED)

test-thorough: .venv/.installed-dev
	$(BIN)/pytest -n 2 -m thorough

# It downloads torch twice, so it is not part of test-all. Run it before a release.
test-installs: .venv/.installed-dev
	$(PIP) uv
	rm -rf .installs
	$(BIN)/uv build --quiet --wheel --out-dir .installs
	$(BIN)/uv venv --quiet --python $(OLDEST) .installs/oldest
	$(BIN)/uv pip install --quiet --python .installs/oldest --resolution lowest-direct -r pyproject.toml
	$(BIN)/uv pip install --quiet --python .installs/oldest "$$(echo .installs/*.whl)[dev]"
	$(BIN)/uv venv --quiet --python $(NEWEST) .installs/newest
	$(BIN)/uv pip install --quiet --python .installs/newest .installs/*.whl
	$(BIN)/pytest tests/test_installs.py
	.installs/oldest/bin/pytest -n 2 --dist worksteal -m "not slow" -o filterwarnings=

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: .venv/.installed-dev
	$(BIN)/mkdocs build --strict

bench: .venv/.installed .bench/finrl/.installed .bench/torchtrade/.installed .bench/vectorbt/.installed
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.waiting

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	$(BIN)/python -m compileall -q trl_trading
	touch $@

.venv/.installed-dev: .venv/.installed
	$(PIP) --editable ".[dev]"
	touch $@

.venv/.installed-extras: .venv/.installed-dev
	$(PIP) --editable ".[tensorboard,wandb,joblib,slurm,ray,optuna,yahoo,crypto,alpaca,mujoco]"
	touch $@

# Each peer gets an environment of its own. FinRL's env is one file, so its many
# dependencies are left out.
.bench/finrl/.installed: constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --constraint constraints.txt torch stable-baselines3
	$(@D)/bin/python -m pip install --quiet --no-deps finrl
	touch $@

.bench/vectorbt/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet vectorbt
	touch $@

# It needs an older TorchRL than ours, so only torch is held to the same version.
.bench/torchtrade/.installed: constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet "$$(grep ^torch== constraints.txt)" torchtrade
	touch $@
