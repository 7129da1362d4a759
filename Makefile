PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Most installed modules are never imported, so each is compiled on first use, and kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long bench-env

demo: $(VENV)/.demo
	$(BIN)/labelnoise demo

test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2 --dist loadfile -m "not long"

test-long: $(VENV)/.dev $(VENV)/.bench
	$(BIN)/pytest -n 2 -m long

bench-env: $(VENV)/.bench

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra, so that a target installs only what it needs, and only once.
$(VENV)/.%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --no-compile --editable ".[$*]"
	touch $@
