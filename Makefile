# `make demo` and `make test` set up all that they need, in the active Python environment or else
# in .venv. Set PYTHON to choose the interpreter that makes .venv.

PYTHON ?= python3
ENV := $(or $(VIRTUAL_ENV),$(CONDA_PREFIX),$(CURDIR)/.venv)
BIN := $(ENV)/bin
export PATH := $(BIN):$(PATH)

BUILD := build/python
SOURCES := $(shell find include src python tests examples -name '*.h' -o -name '*.hpp' \
                                                       -o -name '*.c' -o -name '*.cpp' \
                                                       -o -name '*.cu')
JOBS := $(shell getconf _NPROCESSORS_ONLN)
INSTALL := $(BIN)/python -m pip install --quiet
# Ninja would try to join this make's job server, and print an error.
CMAKE_BUILD := MAKEFLAGS= $(BIN)/cmake --build
TIDY := $(BIN)/run-clang-tidy.py -quiet -hide-progress -j $(JOBS)
PYTEST := $(BIN)/python -m pytest -q --numprocesses $(JOBS) --maxprocesses 4 --dist worksteal
# Tests that depend on the kernels, and so run on every instruction-set level.
KERNEL_TESTS := tests/python/kernels

.PHONY: demo test gpu-report benchmarks develop lint format clean
.PHONY: test-native test-sanitized test-arm test-python test-install

demo: $(BIN)/python
	$(INSTALL) .
	$(BIN)/plait info
	$(BIN)/plait check
	$(BIN)/plait bench mhc --dim 4096

# Two parts at a time, so that each fills the other's idle moments.
test: develop
	$(MAKE) -j 2 --output-sync --no-print-directory lint test-native test-sanitized test-arm
	$(MAKE) --no-print-directory test-python

# For a machine with a GPU. It installs nothing, and needs no network.
gpu-report:
	PYTHON=$(PYTHON) tests/cuda/report.sh

# Rewrites the figures in docs/benchmarks.md and the README's chart. Run nothing else meanwhile.
benchmarks: develop
	$(BIN)/python bench/page.py

$(BIN)/python:
	$(PYTHON) -m venv $(ENV)

# An editable install, whose build folder also holds the C++ tests and the compilation database.
develop: $(BIN)/python
	$(INSTALL) --upgrade pip uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --requirements pyproject.toml --extra test \
	    cmake ninja 'nanobind>=3.0' 'scikit-build-core>=1.0'
	$(INSTALL) --no-build-isolation --no-deps --editable . -Cbuild-dir=$(BUILD) \
	    -Ccmake.define.PLAIT_TESTS=ON -Ccmake.define.PLAIT_WERROR=ON -Ccmake.define.PLAIT_AMX=ON \
	    -Ccmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON

lint:
	@echo clang-format; $(BIN)/clang-format --dry-run --Werror $(SOURCES)
	$(BIN)/ruff format --check --quiet
	$(BIN)/ruff check --quiet
	$(BIN)/mypy
	$(TIDY) -p $(BUILD) '^(?!.*site-packages)'

format:
	@$(BIN)/clang-format -i $(SOURCES)
	$(BIN)/ruff check --quiet --fix-only
	$(BIN)/ruff format --quiet

test-native:
	$(BIN)/ctest --test-dir $(BUILD) --output-on-failure -j $(JOBS)

# With clang where that has its sanitizers, so that a second compiler is held to no warnings too.
HAS_CLANG = $(wildcard $(shell clang++ -print-runtime-dir 2>/dev/null)/libclang_rt.asan*)
test-sanitized:
	$(if $(HAS_CLANG),CC=clang CXX=clang++) $(BIN)/cmake --preset sanitize --log-level=WARNING
	$(CMAKE_BUILD) --preset sanitize -- --quiet
	setarch -R $(BIN)/ctest --preset sanitize -j $(JOBS)

test-arm:
ifeq ($(and $(shell command -v aarch64-linux-gnu-g++),$(shell command -v qemu-aarch64)),)
	@echo "skipped: the NEON tests need aarch64-linux-gnu-g++ and qemu-aarch64"
else
	$(BIN)/cmake --preset aarch64 --log-level=WARNING
	$(CMAKE_BUILD) --preset aarch64 -- --quiet
	$(TIDY) -p build/aarch64 plait_neon
	$(BIN)/ctest --preset aarch64 -j $(JOBS)
endif

test-python:
	for level in $$($(BIN)/python -c 'import plait; print(*plait._core.cpu_info()["levels"][:-1])'); \
	do PLAIT_ISA=$$level $(PYTEST) $(KERNEL_TESTS) || exit; done
	$(PYTEST)

# The routes of installing that compile everything again.
test-install:
	$(BIN)/python -m pytest -q tests/install -m from_scratch

clean:
	rm -rf build
