# Every target sets up .venv by itself.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist loadgroup
OLDEST_TRL := 1.20.0
PEERS := liger-kernel==0.8.7 fla-core==0.6.2 flash-linear-attention==0.6.2 einops==0.8.2
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test suite builds sweep lint docs

demo: .venv/.installed
	$(BIN)/fusewright demo

test: .venv/.installed-dev
	$(BIN)/python -m pytest -q tests/test_install.py

suite: .venv/.installed-dev .venv/trl-$(OLDEST_TRL) .venv/peers
	$(PYTEST) -m "not sweep and not builds"
	PYTHONPATH=.venv/trl-$(OLDEST_TRL) $(PYTEST) tests/hf/test_trl.py

builds: .venv/.installed-dev
	$(PYTEST) -m builds

sweep: .venv/.installed-dev
	$(PYTEST) -m sweep

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed
	$(BIN)/python benchmarks/update_docs.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/trl-%: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ trl==$*

.venv/peers: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ $(PEERS)

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv, which takes a few minutes the first time"
	$(INSTALL) .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing the test tools into .venv"
	$(INSTALL) ".[dev]"
	touch $@ .venv/.installed
