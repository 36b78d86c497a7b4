PYTHON ?= $(firstword $(shell for p in python3.12 python3.11 python3; do \
	$$p -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))' 2>/dev/null && echo $$p; done))
BIN := .venv/bin
FOLDERS := cli benchmarks cluster actors agents memory engine kvpool kernels storage wire examples
IN_NAMESPACE := $(BIN)/python -m memplane.benchmarks.namespaces
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder
ENGINE_TESTS := tests/engine tests/slow/test_hybrid_cluster.py
BENCH ?= replay
TEST_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
EMBEDDING_MODEL := ibm-granite/granite-embedding-97m-multilingual-r2

.PHONY: setup setup-tools demo test test-slow test-soak test-cluster test-clients test-k8s test-rdma test-gpu bench-cluster lmcache check reference lock

setup: .venv/test-model

setup-tools: build/tools/installed

demo: .venv/installed
	$(BIN)/memplane demo

test: .venv/test-model
	$(PYTEST) -m "not slow and not nodes and not kubernetes and not clients"

# In three runs, so that a cluster which lasts until its run ends never shares the memory with the tests of many engines.
test-slow: setup
	$(PYTEST) -m "slow and not soak" $(addprefix --ignore=,$(ENGINE_TESTS) tests/serving)
	$(PYTEST) -m "slow and not soak" $(ENGINE_TESTS)
	$(PYTEST) -m "slow and not soak" tests/serving

test-soak: .venv/test-model
	$(IN_NAMESPACE) $(BIN)/pytest -s -m soak

test-cluster: .venv/test-model
	$(IN_NAMESPACE) $(BIN)/pytest -m "nodes and not soak"

test-clients: .venv/test-model build/clients/node-installed build/clients/python-installed
	$(IN_NAMESPACE) $(BIN)/pytest -m clients tests/clients

test-k8s: .venv/installed
	$(BIN)/pytest -m kubernetes

test-rdma: .venv/installed
	tests/rdma/run

# The GPU is looked for before anything is installed.
test-gpu:
	@nvidia-smi -L >/dev/null 2>&1 || { echo "These tests need an NVIDIA GPU, and nvidia-smi lists none."; exit 1; }
	$(MAKE) .venv/test-model
	$(BIN)/python -m memplane.benchmarks.gpu_check $(STAGES)

bench-cluster: .venv/test-model $(if $(filter peers,$(BENCH)),lmcache)
	$(IN_NAMESPACE) $(BIN)/memplane bench $(BENCH) $(if $(JSON),--json "$(JSON)")

lmcache: build/lmcache/installed

check: .venv/installed build/typecheck/memplane
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	cd build/typecheck && ../../$(BIN)/lint-imports ../../pyproject.toml

reference: .venv/installed
	$(BIN)/python -m memplane.cli.reference docs/reference

lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate --extra dev \
		pyproject.toml -o requirements.lock
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		tests/clients/requirements.in -o tests/clients/requirements.lock

$(BIN)/uv:
	@test -n "$(PYTHON)" || { echo "memplane needs Python 3.11 or 3.12. Name one: make PYTHON=/path/to/python"; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

# Without bytecode, Ray and vLLM take minutes to start.
.venv/installed: pyproject.toml requirements.lock | $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode -r requirements.lock
	$(BIN)/uv pip install --python $(BIN)/python --no-deps --editable .
	touch $@

.venv/test-model: .venv/installed
	$(BIN)/python -m memplane.engine.download $(TEST_MODEL)
	$(BIN)/python -m memplane.engine.download $(EMBEDDING_MODEL)
	touch $@

# A peer for `bench peers`. It does not import on our vLLM, and the last that it does has dropped a field that it reads.
# memplane goes in only for its CPU platform.
build/lmcache/installed: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --compile-bytecode vllm==0.34.0 \
		aiofile aiofiles opentelemetry-exporter-prometheus redis sortedcontainers
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --compile-bytecode --no-deps lmcache==0.5.7.post1 --editable .
	sed -i 's/in cached_reqs.resumed_req_ids:/in getattr(cached_reqs, "resumed_req_ids", ()):/' \
		$(@D)/lib/*/site-packages/lmcache/integration/vllm/lmcache_mp_connector.py
	touch $@

# Published MCP servers, for the tests of tools. They need Node.js.
build/tools/installed:
	npm install --silent --no-audit --no-fund --prefix $(@D) \
		@modelcontextprotocol/server-filesystem@2026.8.31 @modelcontextprotocol/server-everything@2026.8.31
	touch $@

# Agents' clients. They call their makers, so none may start here. The one install script that runs only makes a link.
build/clients/node-installed: tests/clients/package.json tests/clients/package-lock.json
	mkdir -p $(@D)
	cp $^ $(@D)
	npm ci --silent --no-audit --no-fund --ignore-scripts --prefix $(@D)
	node $(@D)/node_modules/@anthropic-ai/claude-code/install.cjs
	touch $@

build/clients/python-installed: tests/clients/requirements.lock | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)/python
	$(BIN)/uv pip install --quiet --python $(@D)/python/bin/python --compile-bytecode -r $<
	touch $@

# mypy and import-linter need the folders under their installed names.
build/typecheck/memplane:
	mkdir -p $@
	for folder in $(FOLDERS); do ln -s ../../../$$folder $@/$$folder; done
