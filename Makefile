PYTHON ?= python3
BIN := .venv/bin
# The tests start many interpreters, which bytecode spares from compiling the sources again.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile
NATIVE_SOURCES := $(shell find kernels benchmarks tests -name '*.cpp' -o -name '*.h' -o -name '*.cu')
TARGET ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
DRAFT ?= HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: setup demo format lint test-fast test test-all sanitize

setup: .venv/installed

.venv/installed: pyproject.toml CMakeLists.txt $(wildcard kernels/cpu/* kernels/common/*)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable '.[dev]' --config-settings build-dir=build
	touch $@

demo: setup
	$(BIN)/autodeploy generate $(TARGET) --draft $(DRAFT) --compare --max-tokens 96 --prompt "Why is the sky blue?"

format: setup
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(BIN)/mypy

test-fast: setup
	HF_HUB_OFFLINE=1 $(PYTEST) --fast

test: lint
	$(PYTEST) -m 'not thorough'

test-all: lint
	$(PYTEST)

sanitize: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/kernels/test_sanitizers.py
