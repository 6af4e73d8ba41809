PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: train test test-all lint bench

train: .venv/.installed
	$(BIN)/trl-trading train $(ARGS)

test: lint
	$(BIN)/pytest -n 2 -m "not slow"

test-all: test .venv/.installed-extras
	$(BIN)/pytest -n 2 -m slow

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/.installed .bench/.installed
	$(BIN)/python -m benchmarks.speed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(PIP) --editable ".[dev]"
	touch $@

.venv/.installed-extras: .venv/.installed-dev
	$(PIP) --editable ".[tensorboard,wandb,joblib,slurm,ray,optuna,yahoo,crypto]"
	touch $@

# The peers get an environment of their own. FinRL's env is one file, so its many
# dependencies are left out.
.bench/.installed: constraints.txt
	$(PYTHON) -m venv .bench
	.bench/bin/python -m pip install --quiet --constraint constraints.txt torch stable-baselines3
	.bench/bin/python -m pip install --quiet --no-deps finrl
	touch $@
