PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4

.PHONY: install run test test-slow peers

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]"
	touch $@

run: install
	$(BIN)/python recipes/r2d2_curiosity.py $(ARGS)

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(PYTEST) $(ARGS)

test-slow: install
	$(PYTEST) -m slow $(ARGS)

# What the benchmarks compare with. Their own pins would replace torch, and are not needed here.
peers: install
	$(BIN)/python -m pip install --no-deps --requirement benchmarks/peers.txt
