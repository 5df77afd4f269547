PYTHON ?= python3
HARBOR_PYTHON ?= python3.12
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# Triton's interpreter makes and frees large arrays, and glibc would hand each one's pages back to the system.
# With these it takes arrays of up to 32 MiB from its heap, keeps 256 MiB free there, and grows it by 16 MiB at a time.
KEEP_FREED_MEMORY := MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=268435456 MALLOC_TOP_PAD_=16777216

.PHONY: verify test lint baseline peer harbor checksums schemas

# Audits the archive, with no torch. On a Hopper GPU it then reruns the challenge's four boards.
# VERIFY_FLAGS=--no-sandbox is for a machine with no Landlock.
verify: .venv/base
	$(BIN)/kernelproof verify .
	@if $(BIN)/python -m kernelproof.judge.gpus; then \
		echo "Installing torch and SGLang's kernels, which are about 4 GB."; \
		$(MAKE) baseline && PATH="$(CURDIR)/$(BIN):$$PATH" kernelproof verify . --rerun --suite challenge $(VERIFY_FLAGS); \
		status=$$?; echo "To rerun the other entries too: . $(BIN)/activate && kernelproof verify --rerun"; exit $$status; \
	else echo "No Hopper GPU here, so the boards were audited but not rerun."; fi

test: .venv/dev .venv/sglang-0.5.23 .venv/sglang-1.0.1 .venv/vllm-0.36.0 .venv/transformers-5.27.1 .venv/triton-3.6 .venv/triton-3.9
	$(BIN)/python -m compileall -q kernels verify tests/support  # once, even where Python is told to keep no bytecode
	$(KEEP_FREED_MEMORY) $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# SGLang pins another torch and a whole server, of which its kernels need neither.
baseline: .venv/base
	$(INSTALL) --editable ".[kernels,baseline]"
	$(INSTALL) --no-deps sglang==0.5.23

peer: baseline
	$(INSTALL) --no-deps --upgrade --target .venv/peer sglang==1.0.1

# For the test that loads exported tasks. Harbor needs Python 3.12 or later.
harbor: .venv/base
	$(HARBOR_PYTHON) -m venv .venv/harbor
	.venv/harbor/bin/python -m pip install --quiet --disable-pip-version-check harbor==0.26.*

# After an edit to a shown solution's comments, or a new figure in the docs.
checksums: .venv/base
	$(BIN)/kernelproof renew

# After a change to the record models.
schemas: .venv/base
	$(BIN)/python -m kernelproof.records.schemas

.venv/base: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("kernelproof needs Python 3.11 or later; try make PYTHON=python3.12")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/dev: .venv/base
	$(INSTALL) --editable ".[kernels,dev]"
	touch $@

# For the adapter's tests, apart from the rest so that the judge does not take it for a working baseline.
.venv/sglang-%: | .venv/dev
	$(INSTALL) --no-deps --target $@ sglang==$* || echo "SGLang has no build for this machine, so its tests will skip."

# For the tests of those two plug-ins, each with only the packages that it imports there.
.venv/vllm-%: | .venv/dev
	$(INSTALL) --no-deps --target $@ vllm==$* --requirement tests/support/vllm_packages.txt \
		|| echo "vLLM has no build for this machine, so its tests will skip."

.venv/transformers-%: | .venv/dev
	$(INSTALL) --no-deps --target $@ transformers==$* "tokenizers==0.23.*" "accelerate==1.*" regex

# The oldest and the newest that the kernels admit. The tests compile them under both.
.venv/triton-%: | .venv/dev
	$(INSTALL) --no-deps --target $@ "triton==$*.*"
