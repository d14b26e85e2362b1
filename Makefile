PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n 2 --dist worksteal

# pip would compile every module of every package, and few are ever imported. Python compiles those on first use.
INSTALL := $(BIN)/pip install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test quick pytest lint demo bench fuzz races

test: .venv/dev
	$(MAKE) --no-print-directory -j 2 lint pytest

quick: .venv/dev
	$(PYTEST) --quick

pytest: .venv/dev
	$(PYTEST)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: .venv/base
	$(BIN)/python examples/demo.py

bench: .venv/dev
	$(BIN)/python -m tools.bench

# A copy of the package in build/TARGET, with kernels that a sanitizer watches.
define sanitized
	rm -rf build/$@ build/lib.* build/temp.*
	CFLAGS="-fsanitize=$(1) -fno-sanitize-recover=all -g -O1" $(INSTALL) --no-deps --target build/$@ .
	rm -rf build/lib.* build/temp.*
	cd build/$@ && PYTHONPATH=../.. LD_PRELOAD="$$(cc -print-file-name=$(2))" ASAN_OPTIONS=detect_leaks=0 \
		../../$(BIN)/python -m tests.read.$@ . $(3)
endef

fuzz: .venv/dev
	$(call sanitized,address -fsanitize=undefined,libasan.so,100000)

races: .venv/dev
	$(call sanitized,thread,libtsan.so,5)

# torch goes in first, so that no other package chooses its version.
.venv/base: pyproject.toml constraints.txt setup.py shardstore/base/_kernels.c
	$(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0
	$(INSTALL) -c constraints.txt -e .
	touch $@

# DGL's own requirements name a torch that is years old.
.venv/dev: .venv/base
	$(INSTALL) -c constraints.txt -e '.[dev]'
	$(INSTALL) --no-deps dgl==2.1.0
	touch $@
