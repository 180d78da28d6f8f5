PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4

# The install compiles no bytecode, so without a cache each new process would parse all of torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install run types test test-slow peers

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@

run: install
	$(BIN)/python recipes/r2d2_curiosity.py $(ARGS)

# mypy cannot tell that recipes/ is trl_explore.recipes, so it reads a copy laid out as installed.
types: install
	rm -rf build/typed && mkdir -p build/typed
	cp -pR trl_explore benchmarks build/typed && cp -pR recipes build/typed/trl_explore
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache

test: types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(PYTEST) $(ARGS)

test-slow: install
	$(PYTEST) -m slow $(ARGS)

# What the benchmarks compare with. Their own pins would replace torch, and are not needed here.
peers: install
	$(BIN)/python -m pip install --no-deps --requirement benchmarks/peers.txt
