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

.PHONY: demo test test-kernels test-oldest test-install lint

demo: $(VENV)/demo.installed
	$(BIN)/jaxattn generate --model $(MODEL) --max-new-tokens 40 "The capital of France is"

test: $(VENV)/test.installed
	$(PYTEST) -m "not exhaustive"

test-kernels: $(VENV)/test.installed
	$(PYTEST) -m exhaustive

test-oldest:
	scripts/check-install.sh "$$(sh scripts/find-python.sh 11)" wheel oldest

test-install:
	for minor in 11 12 13; do for kind in wheel git; do \
		scripts/check-install.sh "$$(sh scripts/find-python.sh $$minor)" $$kind || exit 1; \
	done; done

lint: $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/demo.installed: EXTRAS = models$(DEVICE_EXTRA)
$(VENV)/test.installed: EXTRAS = $(TEST_EXTRAS)
$(VENV)/lint.installed: EXTRAS = test,lint

$(VENV)/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "Install Python 3.12, or pass PYTHON=/path/to/it."; exit 1; }
	"$(PYTHON)" -m venv --clear $(VENV)
