PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# PyPI's torch needs a driver for CUDA 13. For an older one, pip prefers PyTorch's CUDA 12 build.
TORCH_INDEX ?= $(if $(shell nvidia-smi 2>/dev/null | grep 'CUDA Version: 12'),https://download.pytorch.org/whl/cu126)

# The install compiles no bytecode, so without a cache each new process would parse all of torch.
unexport PYTHONDONTWRITEBYTECODE

# These would bring an older Gymnasium or a second pygame, and run without either.
SIMULATORS := "craftax>=1.6" "gymnax>=1.1" "minihack>=1.0.2" "nle>=1.3"

# The tests and the published figures use this torch. Its CUDA build installs this Triton, which a
# CPU build needs only for the kernels' tests.
TORCH := "torch==2.13.0" "triton==3.7.*; sys_platform == 'linux'"
PIP := $(BIN)/python -m pip install --no-compile --constraint constraints.txt \
	$(addprefix --extra-index-url ,$(TORCH_INDEX))

.PHONY: install run constraints types docs test test-slow test-torch gpu-check peers

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable ".[dev]"
	$(PIP) --no-deps $(SIMULATORS)
	touch $@ .venv/.can-run

.venv/.can-run: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

run: .venv/.can-run
	$(BIN)/python recipes/r2d2_curiosity.py $(ARGS)

# Pin the newest release of all that the tests install. torch pins its own CUDA libraries.
NEWEST := build/newest/bin/python -m pip
constraints:
	$(PYTHON) -m venv --clear build/newest
	$(NEWEST) install --quiet --no-compile $(TORCH) --editable ".[dev]"
	$(NEWEST) install --quiet --no-compile --no-deps $(SIMULATORS)
	$(NEWEST) freeze --exclude-editable > build/newest/frozen
	echo '# Written by `make constraints`. `pip install .` accepts other versions.' > constraints.txt
	sed -e 's/+.*//' -e '/^nvidia-/d' -e '/^cuda-/d' build/newest/frozen >> constraints.txt
	rm -rf build/newest

# mypy cannot tell that recipes/ is trl_explore.recipes, so it reads links laid out as installed.
# A copy would race with the bytecode that `docs` writes at the same time.
types: install
	rm -rf build/typed && mkdir -p build/typed/trl_explore
	cd build/typed && ln -s ../../benchmarks ../../manual .
	cd build/typed/trl_explore && ln -s ../../../trl_explore/* ../../../recipes .
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache

docs: install
	$(BIN)/python -m manual.pages
	$(BIN)/python -m zensical build --clean --strict --config-file build/site.yaml

test: install
	$(MAKE) --jobs 2 --output-sync types docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(PYTEST) $(ARGS)

test-slow: install
	$(PYTEST) -m slow $(ARGS)

# The tests on another torch, in an environment of their own. VERSION is 2.11, say, or newest.
OTHER := build/torch-$(VERSION)
test-torch:
	@test -n "$(VERSION)" || { echo "Give a version: make test-torch VERSION=2.11, or VERSION=newest"; exit 2; }
	$(PYTHON) -m venv $(OTHER)
	$(OTHER)/bin/python -m pip install --quiet uv
	$(OTHER)/bin/uv pip install --system-certs --python $(OTHER)/bin/python --upgrade-package torch \
		"torch$(if $(filter newest,$(VERSION)),,==$(VERSION).*)" --editable ".[dev]"
	$(OTHER)/bin/python -m pip install --quiet --no-deps $(SIMULATORS)
	$(OTHER)/bin/python -c "import torch; print('Testing on torch', torch.__version__)"
	$(subst $(BIN),$(OTHER)/bin,$(PYTEST)) $(ARGS)

# It installs nothing, so that it works offline: in .venv if there is one, and else in PYTHON.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_check.py $(ARGS)

# What the benchmarks compare with. Their own pins would replace torch, and are not needed here.
peers: install
	$(BIN)/python -m pip install --no-deps --requirement benchmarks/peers.txt
