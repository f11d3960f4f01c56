PYTHON ?= python3
VENV ?= .venv
CLIENTS_VENV ?= .venv-clients
TITAN_VENV ?= .venv-titan
TORCH ?= torch==2.13.0
export PATH := $(abspath $(VENV))/bin:$(PATH)
BIN := $(abspath $(VENV))/bin
CLIENTS_BIN := $(abspath $(CLIENTS_VENV))/bin
TITAN_BIN := $(abspath $(TITAN_VENV))/bin

PYTHON_SOURCES := $(shell find stagegrad -name '*.py' ! -name _built_for.py)
CYTHON_SOURCES := $(shell find stagegrad -name '*.pyx' -o -name '*.pxd')
EXTENSION_SOURCES := setup.py pyproject.toml $(CYTHON_SOURCES) $(wildcard _build/*.py stagegrad/csrc/* stagegrad/csrc/*/*)

.PHONY: build demo test test-full test-asan test-wheel test-matrix test-clients test-titan test-models test-gpu lint bench compare clean

build: $(VENV)/.built

$(VENV)/.installed: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' -r requirements-dev.txt
	touch $@

$(VENV)/.built: $(VENV)/.installed $(EXTENSION_SOURCES)
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@

$(CLIENTS_VENV)/.installed: $(wildcard tests/clients/requirements*.txt)
	$(PYTHON) -m venv $(CLIENTS_VENV)
	$(CLIENTS_BIN)/pip install --quiet '$(TORCH)' -r tests/clients/requirements.txt
	$(CLIENTS_BIN)/pip install --quiet --no-deps --ignore-requires-python \
		-r tests/clients/requirements-megatron.txt
	touch $@

$(CLIENTS_VENV)/.built: $(CLIENTS_VENV)/.installed $(EXTENSION_SOURCES)
	$(CLIENTS_BIN)/pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@

$(TITAN_VENV)/.installed: tests/clients/titan/requirements.txt
	$(PYTHON) -m venv $(TITAN_VENV)
	$(TITAN_BIN)/pip install --quiet uv
	$(TITAN_BIN)/uv pip install --quiet --python $(TITAN_BIN)/python -r $<
	touch $@

# Not editable, since the extensions in the checkout are built against another torch.
$(TITAN_VENV)/.built: $(TITAN_VENV)/.installed $(EXTENSION_SOURCES) $(PYTHON_SOURCES)
	rm -rf build/lib.*
	$(TITAN_BIN)/pip install --quiet --no-build-isolation --no-deps .
	touch $@

demo: build
	$(BIN)/python examples/demo.py

test: build
	$(BIN)/pytest -n 2

test-full: build
	$(BIN)/pytest -n 2 --full

test-asan: build
	bash tools/test_asan.sh

test-wheel: $(VENV)/.installed
	bash tools/test_wheel.sh

test-matrix: $(VENV)/.installed
	$(BIN)/python tools/matrix.py

test-models: build
	$(BIN)/python tools/sweep_models.py

# With the torch that is installed, so it makes no environment.
test-gpu:
	$(PYTHON) tools/test_gpu.py

test-clients: $(CLIENTS_VENV)/.built
	PATH="$(CLIENTS_BIN):$$PATH" $(CLIENTS_BIN)/pytest tests/clients
	$(MAKE) test-titan

# Not in the root, where the ranks would import the checkout. uv leaves compiling to the first import.
test-titan: $(TITAN_VENV)/.built
	cd tests/clients && PYTHONDONTWRITEBYTECODE= PATH="$(TITAN_BIN):$$PATH" $(TITAN_BIN)/pytest titan

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint $(CYTHON_SOURCES)
	$(BIN)/clang-format --dry-run --Werror $(shell git ls-files '*.cpp' '*.h')
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest stagegrad._core stagegrad._native.inspection \
		stagegrad._native.planner stagegrad.schedules._search --mypy-config-file pyproject.toml

bench: build
	$(BIN)/asv machine --yes
	$(BIN)/asv run --environment existing --set-commit-hash $$(git rev-parse HEAD) --show-stderr

compare: build
	$(BIN)/python -m bench.compare

clean:
	rm -rf $(VENV) $(CLIENTS_VENV) $(TITAN_VENV) .asv build dist *.egg-info stagegrad/_built_for.py
	find stagegrad -name '*.so' -delete
