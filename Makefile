PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --python $(BIN)/python
HAS_GPU := $(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'
BUILD := $(BIN)/python setup.py --quiet build_ext --inplace
TEST_CONFIGS := build/test-prefill.conf build/test-decode.conf build/test-latent.conf
CXX_SOURCES = $(shell find csrc tests/simulator -name '*.cu' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.h')
WHEEL_ARCHS ?= 8.0 9.0 10.0 12.0
WHEEL := $(CURDIR)/build/wheel

# vLLM and FlashInfer look for ninja on PATH.
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: help demo test lint format kernels wheel
help:
	@echo "make demo     set up .venv and generate text through vLLM; with a GPU, build the kernels first"
	@echo "make test     set up .venv and run the tests (PYTEST_ARGS is passed on)"
	@echo "make lint     check style, types and the direction of imports"
	@echo "make format   format Python and C++"
	@echo "make kernels  build the kernels in place; see docs/kernel-configs.md"
	@echo "make wheel    build a manylinux wheel with the kernels, in dist/; see docs/install.md"

demo: .venv/demo.stamp
	@if $(HAS_GPU); then $(BUILD); fi
	$(BIN)/python examples/demo.py

test: .venv/dev.stamp $(TEST_CONFIGS)
	@if $(HAS_GPU); then \
	  VLLM_CHUNK_PREFILL_CONFIG=build/test-prefill.conf \
	  VLLM_PAGED_DECODE_CONFIG=build/test-decode.conf \
	  QUIRE_LATENT_CONFIG=build/test-latent.conf \
	  QUIRE_DTYPES="$$(cat tests/configs/dtypes.txt),fp16:fp8_e5m2" $(BUILD) && \
	  $(BIN)/python -m pytest $(PYTEST_ARGS); \
	else \
	  $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup $(PYTEST_ARGS); \
	fi

# On a GPU the kernel tests need their own variants, and the engine tests the default ones.
build/test-prefill.conf: tests/configs/prefill.conf configs/chunk_prefill_default.conf
build/test-decode.conf: tests/configs/decode.conf configs/paged_decode_default.conf
build/test-latent.conf: tests/configs/latent.conf configs/latent_default.conf
$(TEST_CONFIGS):
	@mkdir -p build
	@cat $^ > $@

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: .venv/dev.stamp
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_SOURCES)

kernels: .venv/demo.stamp
	$(BUILD)

# In an environment of its own, which has NVIDIA's compiler and needs neither torch nor vLLM.
wheel: | $(BIN)/uv
	rm -rf "$(WHEEL)" build/lib.* build/bdist.*
	$(BIN)/uv venv --quiet --python $(PYTHON) "$(WHEEL)/env"
	$(BIN)/uv pip install --python "$(WHEEL)/env" --requirement requirements/wheel.txt
	CUDA_HOME="$$(echo "$(WHEEL)"/env/lib/python*/site-packages/nvidia/cu13)" \
	  TORCH_CUDA_ARCH_LIST="$(WHEEL_ARCHS)" QUIRE_STRICT_CONFIG=1 \
	  $(BIN)/uv build --wheel --no-build-isolation --python "$(WHEEL)/env" --out-dir "$(WHEEL)/plain"
	PATH="$(WHEEL)/env/bin:$$PATH" auditwheel repair --wheel-dir "$(WHEEL)/tagged" "$(WHEEL)"/plain/*.whl
	$(BIN)/uv pip install --python "$(WHEEL)/env" --no-deps "$(WHEEL)"/tagged/*.whl
	"$(WHEEL)/env/bin/python" -I -c 'from vllm_plugin import _C; print(len(_C.kernels()), "kernels")'
	mkdir -p dist
	cp "$(WHEEL)"/tagged/*.whl dist/

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint requirements/constraints.txt uv

# The editable install declares the entry points. Kernels are a step of their own, which shows progress.
.venv/%.stamp: requirements/constraints.txt requirements/demo.txt requirements/dev.txt pyproject.toml setup.py | $(BIN)/uv
	$(INSTALL) --requirement requirements/$*.txt
	QUIRE_NO_KERNELS=1 $(INSTALL) --no-deps --no-build-isolation --editable .
	touch $@
