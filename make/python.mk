# The Python package, and whatever else needs PyTorch, JAX or onnx. Set PEERS to
# use an environment that already has them.

PEERS ?= .peers
PYTHON := $(abspath $(PEERS))/bin/python
# Tests and benchmarks use the package and the command of this tree.
PYTHON_ENV := PYTHONPATH="$(CURDIR)/python" DISTATTRD="$(CURDIR)/bin/distattrd"

.PHONY: peers test-peers lint-python

peers: $(PYTHON)

$(PYTHON):
	micromamba create -y -p $(abspath $(PEERS)) -c conda-forge python=3.12 pytorch-cpu jax 'jaxlib=*=cpu*' \
	  onnx onnxscript transformers safetensors ruff mypy pytest pip setuptools wheel

test-peers: build $(PYTHON)
	$(PYTHON_ENV) $(PYTHON) -m pytest -q python/tests
	$(PYTHON_ENV) $(PYTHON) -m pytest -q proof

lint-python: $(PYTHON)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check python examples bench proof
	$(PYTHON) -m mypy --config-file python/pyproject.toml python/distattr $(wildcard examples/*/*.py) bench/*.py
