VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
COMPILED := $(VENV)/.compiled
WORKERS ?= 3
HIVEMIND ?= build/hivemind
OLDEST ?= build/oldest
JS_LIBP2P ?= build/js-libp2p

# Or each of the tests' hundreds of processes would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo lint check test test-long test-tools test-architectures test-js simulate soak
.PHONY: bench bench-tensors bench-network bench-data bench-faults bench-learning bench-finetune lock
.PHONY: bench-chats bench-tool-use bench-learner gpu-check test-oldest

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements.lock setup.py p2pd/tensors/_native.c
	python=$$(scripts/prerequisites.sh build) && \
		"$$python" scripts/environment.py $(if $(OWN_TORCH),--own) $(VENV) $(PIP_OPTIONS) -e '.[dev]'
	# libp2p brings along outdated stubs for trio, which would hide trio's own types from mypy.
	rm -rf $(VENV)/lib/python*/site-packages/trio-stubs
	touch $@

# For a node that only relays. `make install` adds the rest.
.PHONY: install-light
install-light:
	python=$$(scripts/prerequisites.sh build) && "$$python" scripts/environment.py --light $(VENV) -e .

demo: install
	$(BIN)/p2pd demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# These never wait, so a worker more than there are cores would only repeat the imports.
check: lint
	$(BIN)/pytest -q -n logical --maxprocesses 4 --dist worksteal -m 'not slow and not long'

# Tests that need a missing tool skip, and say which.
test-tools:
	-scripts/prerequisites.sh test

# The tests import a fifth of what pip would compile. Collecting them compiles that much, while mypy has the other core.
$(COMPILED): $(INSTALLED)
	-$(BIN)/pytest -q --collect-only >/dev/null
	touch $@

test: PIP_OPTIONS := --no-compile
test: install
	$(MAKE) --no-print-directory -j 3 lint test-tools $(COMPILED)
	$(BIN)/pytest -q -n $(WORKERS) --dist worksteal -rsfE --durations 10 -m 'not long'

test-long: install test-tools
	$(BIN)/pytest -q -n 2 -rsfE -m long

test-architectures: install
	P2PD_ALL_ARCHITECTURES=1 $(BIN)/pytest -q -n $(WORKERS) tests/learner/test_architectures.py tests/learner/test_isolation.py \
		tests/learner/test_large_sources.py

# The learner's tests, with the lower bounds of torch and transformers in pyproject.toml.
test-oldest:
	python=$$(scripts/prerequisites.sh build) && "$$python" -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet --disable-pip-version-check -e '.[dev]' \
		$$(sed -nE 's/^ *"(torch|transformers)>=([0-9.]+).*/\1==\2/p' pyproject.toml)
	$(OLDEST)/bin/pytest -q -n $(WORKERS) -rsfE tests/learner tests/muon

test-js: install
	npm install --prefix $(JS_LIBP2P) --silent --save-exact libp2p@3.5.2 @libp2p/tcp@11.0.30 \
		@libp2p/websockets@10.1.21 @chainsafe/libp2p-noise@17.0.0 @chainsafe/libp2p-yamux@8.0.1
	P2PD_JS_LIBP2P=$(JS_LIBP2P) $(BIN)/pytest -q tests/net/test_js_libp2p.py

simulate: install
	$(BIN)/python -m tests.simulation 0 10000 $(ARGS)
	$(BIN)/python -m tests.simulation 0 10000 --stripes $(ARGS)

soak: install test-tools
	$(BIN)/python -m tests.soak $(ARGS)

# hivemind's pins conflict with ours, so it has an environment of its own.
$(HIVEMIND)/.installed: | $(INSTALLED)
	$(BIN)/python -m venv $(HIVEMIND)
	$(HIVEMIND)/bin/python -m pip install --quiet --disable-pip-version-check torch==2.13.0
	$(HIVEMIND)/bin/python -m pip install --quiet --disable-pip-version-check hivemind==1.1.12 numpy==2.3.5
	touch $@

bench: install $(HIVEMIND)/.installed
	$(BIN)/python -m benchmarks.speed --hivemind $(HIVEMIND) $(ARGS)

bench-tensors: install
	$(BIN)/python -m benchmarks.tensors

bench-network: install test-tools
	$(BIN)/python -m benchmarks.network

bench-learning: install
	$(BIN)/python -m benchmarks.learning

bench-finetune: install
	$(BIN)/python -m benchmarks.finetune

bench-data: install
	$(BIN)/python -m benchmarks.data

bench-chats: install
	$(BIN)/python -m benchmarks.chats

bench-tool-use: install
	$(BIN)/python -m benchmarks.tool_use

bench-learner: install
	$(BIN)/python -m benchmarks.gpu $(ARGS)

gpu-check: install
	$(BIN)/python -m benchmarks.gpu.check $(ARGS)

bench-faults: install
	$(BIN)/python -m benchmarks.faults

# Record the versions in .venv as the tested ones. torch's build and CUDA libraries depend on the machine.
lock:
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' | grep -viE '^(nvidia|cuda|triton)' > requirements.lock
