PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
# The longest first, so that those that run at once end together.
SUITES := stacks kubernetes torch bundle slurm-tools slurm faults chaos upgrade cloud dashboard laptop identity envoy data focus
BUNDLE_PYTHON ?= 3.12

# Tests start thousands of processes, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo gpu-bundle test lint format suites testbeds

demo: $(VENV)/.installed
	$(BIN)/tidelane demo

# "tidelane doctor --gpu" in one file, for a machine that has PyTorch and no network.
gpu-bundle: $(VENV)/.installed
	$(BIN)/python deploy/gpu-bundle/build.py --python $(BUNDLE_PYTHON) dist/tidelane-doctor.pyz

test: $(VENV)/.developer
	$(BIN)/pytest --numprocesses 2 --ignore tests/suites

# A suite tests against a real outside system, which its install script fetches.
test-%: $(VENV)/.developer
	PATH="$(abspath $(BIN)):$$PATH" testbeds/$*/install
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest tests/suites/$*

suites: $(addprefix test-,$(SUITES))

testbeds: $(VENV)/.developer
	for suite in $(SUITES); do PATH="$(abspath $(BIN)):$$PATH" testbeds/$$suite/install || exit; done

lint: $(VENV)/.developer
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.developer
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	touch $@

$(VENV)/.developer: $(VENV)/.installed
	$(PIP) "pip>=25.1"
	$(PIP) --editable ".[all]" --group dev
	touch $@
