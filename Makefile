PYTHON ?= python3
VENV ?= .venv
# The first Python here that is 3.12 or newer, which the newer releases of JAX need.
NEWER_PYTHON ?= $(shell \
	for python in python3.14 python3.13 python3.12 "$${PYENV_ROOT:-$$HOME/.pyenv}"/versions/3.1[2-9]*/bin/python; do \
		if "$$python" -c 'import ensurepip, venv' 2>/dev/null; then echo "$$python"; break; fi; \
	done)
# The folder of the CUDA 13 toolkit. nvcc is asked for it, since the one on the path may be a wrapper.
CUDA_TOOLKIT ?= $(shell nvcc --version 2>/dev/null | grep -q 'release 13' && \
	nvcc --dryrun -E -x cu /dev/null 2>&1 | sed -n 's/^.. TOP=//p')
H100_PYTHON = JAX_PLATFORMS=cpu XLA_FLAGS=--xla_gpu_cuda_data_dir=$(CUDA_TOOLKIT) .venv-h100/bin/python

.PHONY: demo test examples test-newer h100 h100-gpt2-xl lint notebooks docs

demo: $(VENV)/.runtime
	$(VENV)/bin/nnlab train

test: $(VENV)/.dev
	$(VENV)/bin/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

examples: $(VENV)/.dev
	$(VENV)/bin/python -m pytest -q -n auto --maxprocesses 4 -m examples tests/test_package.py

test-newer:
	@if [ -z "$(NEWER_PYTHON)" ]; then echo "Skipping the tests on a newer JAX: no Python 3.12 or newer."; \
	else $(MAKE) test examples PYTHON="$(NEWER_PYTHON)" VENV=.venv-newer; fi

# Compile for an H100 and read the optimised programs. It needs no GPU.
h100:
	@if [ -z "$(CUDA_TOOLKIT)" ]; then echo "Skipping the H100 checks: no CUDA 13 toolkit (nvcc)."; \
	elif [ -z "$(NEWER_PYTHON)" ]; then echo "Skipping the H100 checks: no Python 3.12 or newer."; \
	else $(MAKE) -s .venv-h100/.installed && $(H100_PYTHON) -m pytest -q --confcutdir tests/h100 tests/h100; fi

h100-gpt2-xl: .venv-h100/.installed
	$(H100_PYTHON) benchmarks/h100_gpt2_xl.py

notebooks: $(VENV)/.dev
	$(VENV)/bin/python -m pytest -q -m notebooks tests/test_notebooks.py

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

docs: $(VENV)/.docs
	$(VENV)/bin/mkdocs build -f .mkdocs.yml

$(VENV)/.runtime: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install -q -e .
	touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(VENV)/bin/python -m pip install -q -e ".[dev]"
	touch $@

$(VENV)/.docs: $(VENV)/.runtime
	$(VENV)/bin/python -m pip install -q -e ".[docs]"
	touch $@

# JAX only asks cuDNN for its version here, so the libraries that cuDNN depends on are left out.
.venv-h100/.installed: pyproject.toml
	$(NEWER_PYTHON) -m venv .venv-h100
	.venv-h100/bin/python -m pip install -q -e . pytest jax==0.11.2 jaxlib==0.11.2 jax-cuda13-plugin==0.11.2
	.venv-h100/bin/python -m pip install -q --no-deps "nvidia-cudnn-cu13>=9.19,<10"
	touch $@
