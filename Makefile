# Each target sets up what it needs. PYTHON=... chooses the interpreter.

# The kernels need JAX 0.11.2, which needs Python 3.12; on 3.11 only the xla backend runs.
PYTHON ?= $(shell sh scripts/find-python.sh)
VENV ?= .venv
BIN := $(VENV)/bin
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

ifeq ($(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu),gpu)
DEVICE_EXTRA := ,cuda12
TEST_EXTRAS := test,cuda12
else
TEST_EXTRAS := test,oracle
export JAX_PLATFORMS := cpu
endif

PYTEST := $(BIN)/python -m pytest -q -n 2 --dist worksteal
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
RESOLVE := $(BIN)/uv pip compile pyproject.toml --quiet --upgrade --no-annotate --group build \
	--custom-compile-command "make constraints"

.PHONY: demo demo-ptx test test-kernels test-matrix test-oldest test-newest test-install
.PHONY: lint constraints

demo: $(VENV)/demo.installed
	$(BIN)/jaxattn generate --model $(MODEL) --max-new-tokens 40 "The capital of France is"

demo-ptx: $(VENV)/demo-ptx.installed
	$(BIN)/python -m tests.ptx.generate --model $(MODEL)

test: $(VENV)/test.installed
	$(PYTEST) -m "not exhaustive"

test-kernels: $(VENV)/test.installed
	$(PYTEST) -m "exhaustive and not matrix"

test-matrix: $(VENV)/test.installed
	$(PYTEST) -m matrix

test-oldest:
	scripts/check-install.sh "$$(sh scripts/find-python.sh 11)" wheel oldest

test-newest:
	"$$(sh scripts/find-python.sh 13)" scripts/newest.py $(TESTS)

test-install:
	for minor in 11 12 13; do for kind in wheel git; do \
		scripts/check-install.sh "$$(sh scripts/find-python.sh $$minor)" $$kind || exit 1; \
	done; done

lint: $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The newest and the oldest versions that pyproject.toml allows.
constraints: | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --upgrade uv
	$(RESOLVE) --universal --python-version 3.11 --output-file constraints.txt \
		--extra test --extra oracle --extra lint --extra cuda12 >/dev/null
	$(RESOLVE) --resolution lowest-direct --python-version 3.11 --python-platform linux \
		--output-file constraints-oldest.txt --extra test >/dev/null

$(VENV)/demo.installed: EXTRAS = models$(DEVICE_EXTRA)
$(VENV)/demo-ptx.installed: EXTRAS = models,compile
$(VENV)/test.installed: EXTRAS = $(TEST_EXTRAS)
$(VENV)/lint.installed: EXTRAS = test,lint

# An isolated build would take its tools without the constraints.
$(VENV)/%.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) hatchling editables
	$(INSTALL) --no-build-isolation --editable ".[$(EXTRAS)]"
	touch $@

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "Install Python 3.12, or pass PYTHON=/path/to/it."; exit 1; }
	"$(PYTHON)" -m venv --clear $(VENV)
