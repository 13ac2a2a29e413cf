# Every target sets up .venv by itself.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist loadgroup
OLDEST_TRL := 1.20.0
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test builds sweep lint docs

demo: .venv/.installed
	$(BIN)/fusewright demo

test: .venv/.installed-dev .venv/trl-$(OLDEST_TRL)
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

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv, which takes a few minutes the first time"
	$(INSTALL) .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing the test tools into .venv"
	$(INSTALL) ".[dev]"
	touch $@ .venv/.installed
