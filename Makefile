PYTHON ?= python3
BIN := .venv/bin

.PHONY: test lint demo bench

test: lint
	$(BIN)/pytest -q -n 2

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: .venv/base
	$(BIN)/python examples/demo.py

bench: .venv/dev
	$(BIN)/python -m tools.bench

# torch goes in first, so that no other package chooses its version.
.venv/base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

# DGL's own requirements name a torch that is years old.
.venv/dev: .venv/base
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	$(BIN)/pip install -q --no-deps dgl==2.1.0
	touch $@
