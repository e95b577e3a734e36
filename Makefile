VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
WORKERS ?= 3

.PHONY: install demo lint check test test-tools simulate bench-tensors bench-network bench-data bench-faults bench-learning lock

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements.lock setup.py p2pd/tensors/_native.c
	python=$$(scripts/prerequisites.sh build) && "$$python" -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c requirements.lock -e '.[dev]'
	# libp2p brings along outdated stubs for trio, which would hide trio's own types from mypy.
	rm -rf $(VENV)/lib/python*/site-packages/trio-stubs
	touch $@

demo: install
	$(BIN)/p2pd demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint
	$(BIN)/pytest -q -n $(WORKERS) -m 'not slow'

# Tests that need a missing tool skip, and say which.
test-tools:
	-scripts/prerequisites.sh test

test: lint test-tools
	$(BIN)/pytest -q -n $(WORKERS) --dist worksteal -rsfE

simulate: install
	$(BIN)/python -m tests.simulation 0 10000

bench-tensors: install
	$(BIN)/python -m benchmarks.tensors

bench-network: install test-tools
	$(BIN)/python -m benchmarks.network

bench-learning: install
	$(BIN)/python -m benchmarks.learning

bench-data: install
	$(BIN)/python -m benchmarks.data

bench-faults: install
	$(BIN)/python -m benchmarks.faults

# Record the versions in .venv as the tested ones. torch's build and CUDA libraries depend on the machine.
lock:
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' | grep -viE '^(nvidia|cuda|triton)' > requirements.lock
