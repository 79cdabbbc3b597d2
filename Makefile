# `make demo` and `make test` set up all that they need, in the active Python environment or else
# in .venv. Set PYTHON to choose the interpreter that makes .venv.

PYTHON ?= python3
ENV := $(or $(VIRTUAL_ENV),$(CONDA_PREFIX),$(CURDIR)/.venv)
BIN := $(ENV)/bin
export PATH := $(BIN):$(PATH)

BUILD := build/python
SOURCES := $(shell find include src python tests examples -name '*.h' -o -name '*.hpp' \
                        -o -name '*.c' -o -name '*.cpp' -o -name '*.cu')
JOBS := $(shell getconf _NPROCESSORS_ONLN)
INSTALL := $(BIN)/python -m pip install --quiet
# Ninja would try to join this make's job server, and print an error.
CMAKE_BUILD := MAKEFLAGS= $(BIN)/cmake --build
TIDY := $(BIN)/run-clang-tidy.py -quiet -hide-progress -j $(JOBS)
IN_PARALLEL := -q --numprocesses $(JOBS) --maxprocesses 4 --dist worksteal
# OpenMP's threads would spin on the cores that the other workers need.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest $(IN_PARALLEL)

# nvcc takes minutes, so only `make test` uses it on a machine with no GPU. CUDA=ON insists on it.
CUDA ?= $(if $(shell nvidia-smi --list-gpus 2>/dev/null | grep '^GPU'),AUTO,OFF)

ifneq ($(shell command -v ccache),)
export CMAKE_C_COMPILER_LAUNCHER ?= ccache
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
export CMAKE_CUDA_COMPILER_LAUNCHER ?= ccache
endif

.PHONY: demo quick test gpu-report benchmarks develop lint format clean
.PHONY: test-native test-sanitized test-arm test-python test-install test-torch-versions
.PHONY: test-ascend

demo: $(BIN)/python
	$(if $(filter OFF,$(CUDA)),@echo 'Building without the CUDA kernels; `make demo CUDA=ON` has them.')
	$(INSTALL) . -Ccmake.define.PLAIT_CUDA=$(CUDA)
	$(BIN)/plait info
	$(BIN)/plait check
	$(BIN)/plait bench mhc --dim 4096
	$(BIN)/plait bench model --prompt 128 --seconds 0.05

# For the inner loop: the library alone, on this CPU's best level, without the slow tests.
quick: develop
	$(BIN)/ruff check --quiet
	$(BIN)/plait check
	$(PYTEST) -m 'not slow and not from_scratch'

# Two parts at a time, so that each fills the other's idle moments.
test:
	$(MAKE) --no-print-directory develop CUDA=$(if $(filter file,$(origin CUDA)),AUTO,$(CUDA))
	$(MAKE) -j 2 --output-sync --no-print-directory lint test-native test-sanitized test-arm
	$(MAKE) --no-print-directory test-python

# For a machine with a GPU. It installs nothing, and needs no network. It takes STEPS and REPORT.
gpu-report:
	$(PYTHON) tests/cuda/report.py $(STEPS) $(if $(REPORT),--report '$(REPORT)')

# Rewrites the figures and the chart of docs/benchmarks.md. Run nothing else meanwhile.
benchmarks: develop
	$(BIN)/python bench/page.py

$(BIN)/python:
	$(PYTHON) -m venv $(ENV)

TOOLS := $(ENV)/.plait-tools
$(TOOLS): pyproject.toml | $(BIN)/python
	$(INSTALL) --upgrade pip uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --requirements pyproject.toml --extra test \
	    --compile-bytecode \
	    cmake ninja 'nanobind>=3.0' 'scikit-build-core>=1.0'
	@touch $@

# An editable install, whose build folder also has the C++ tests' rules and the compilation database.
develop: $(TOOLS)
	$(INSTALL) --no-build-isolation --no-deps --editable . -Cbuild-dir=$(BUILD) \
	    -Cbuild.targets='_core;plait_acl' -Ccmake.define.PLAIT_CUDA=$(CUDA) \
	    -Ccmake.define.PLAIT_TESTS=ON -Ccmake.define.PLAIT_WERROR=ON \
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
	$(CMAKE_BUILD) $(BUILD) -- --quiet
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

# The levels above avx512 differ from it only in the products, so the best stands for it elsewhere.
test-python:
	for level in $$($(BIN)/python -c 'import plait; print(*plait._core.cpu_info()["levels"][:-1])'); \
	do case $$level in avx512*) only='test_matmul.py or test_linear.py';; *) only=;; esac; \
	   PLAIT_ISA=$$level $(PYTEST) tests/python/kernels -k "$$only" || exit; done
	$(PYTEST)

# The Python tests in conda environments, on the oldest torch that we promise and on a middle one.
CONDA ?= micromamba
test-torch-versions: test-torch-2.10 test-torch-2.13
test-torch-2.10: CONDA_PYTHON = 3.10
test-torch-2.10: TRANSFORMERS = ==5.17.*
test-torch-%: CONDA_PYTHON ?= 3.12
test-torch-%: PREFIX = $(CURDIR)/build/torch-$*
test-torch-%:
	test -d $(PREFIX) || $(CONDA) create --quiet --yes --prefix $(PREFIX) --channel conda-forge \
	    python=$(CONDA_PYTHON) pytorch-cpu=$* pip
	$(PREFIX)/bin/python -m pip install --quiet '.[test]' 'transformers$(TRANSFORMERS)' \
	    -Ccmake.define.PLAIT_CUDA=OFF
	PATH=$(PREFIX)/bin:$$PATH $(PREFIX)/bin/python -m pytest $(IN_PARALLEL) tests/python

# Triton for Ascend takes the place of torch's own Triton, and its interpreter needs an older NumPy.
# So they have a folder of their own, which goes before the environment's.
build/ascend: | $(TOOLS)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $@ \
	    triton-ascend==3.2.0 ascendnpu-ir==1.2.0 pybind11 'numpy<2.3'
test-ascend: develop build/ascend
	PYTHONPATH=build/ascend TRITON_INTERPRET=1 $(PYTEST) tests/ascend/test_interpreted.py
	PYTHONPATH=build/ascend $(PYTEST) tests/ascend/test_lowered.py

# The routes of installing that compile everything again.
test-install:
	$(BIN)/python -m pytest -q tests/install -m from_scratch

clean:
	rm -rf build
