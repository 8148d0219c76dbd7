PYTHON ?= python3
BIN := .venv/bin
# The tests start many interpreters, which bytecode spares from compiling the sources again.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile
NATIVE_SOURCES := $(shell find kernels benchmarks tests -name '*.cpp' -o -name '*.h' -o -name '*.cu')
TARGET ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
DRAFT ?= HuggingFaceTB/SmolLM2-135M-Instruct
# The fastest setting, which rounds the target to 4 bits. `make demo PRECISION=` keeps its 16-bit weights.
PRECISION ?= --quantization int4
# With a GPU, `===` passes over builds such as 2.13.0+cpu, which `==` would take.
HAS_GPU = $(shell nvidia-smi --list-gpus 2>/dev/null | grep '^GPU')
TORCH ?= torch$(if $(HAS_GPU),===,==)2.13.0

.PHONY: setup demo format lint test-fast test test-all sanitize wheel

setup: .venv/installed

.venv/installed: pyproject.toml CMakeLists.txt $(wildcard kernels/cpu/* kernels/host/* kernels/common/* kernels/cuda/*.h kernels/cuda/*.cpp)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	@# A CUDA build of torch has brought its own Triton. Otherwise the tests get the oldest that is supported.
	$(BIN)/python -m pip show --quiet triton 2>/dev/null || $(BIN)/python -m pip install --quiet 'triton==3.6.*'
	$(BIN)/python -m pip install --quiet --editable '.[dev]' --config-settings build-dir=build
	touch $@

demo: setup
	$(BIN)/autodeploy generate $(TARGET) --draft $(DRAFT) $(PRECISION) --compare --max-tokens 96 --prompt "Why is the sky blue?"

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

wheel:
	PYTHON=$(PYTHON) deploy/build-wheel.sh
