# The Python package, and whatever else needs PyTorch, JAX or onnx. Set PEERS to
# use an environment that already has them.

PEERS ?= .peers
PYTHON := $(abspath $(PEERS))/bin/python
# Tests and benchmarks use the package and the command of this tree.
PYTHON_ENV := PYTHONPATH="$(CURDIR)/python" DISTATTRD="$(CURDIR)/bin/distattrd"
# Tests compare results bit for bit with these releases, and some results change between
# them, such as an FP8 cast past the range. Delete PEERS after changing a version.
PEER_PACKAGES := python=3.12 pytorch-cpu=2.10.0 numpy=2.5.4 jax=0.10.2 'jaxlib=0.10.2=cpu*' \
  onnx=1.21.0 onnxruntime=1.24.2 onnxscript=0.5.6 transformers=5.17.0 safetensors=0.8.0 \
  ruff=0.16.9 mypy=1.20.0 pytest=9.1.1 pip=26.2.1 setuptools=84.0.0 wheel=0.48.0

##@ Python

.PHONY: peers test-peers test-opinfo lint-python bench-training

peers: $(PYTHON) ## Create the environment PEERS, by default .peers, with micromamba

$(PYTHON):
	micromamba create -y -p $(abspath $(PEERS)) --override-channels -c conda-forge $(PEER_PACKAGES)

# JAX's tests have a process to themselves, since others fork, and its threads make that unsafe.
test-peers: build $(PYTHON) ## Run the Python package's tests and the numeric proofs [peers]
	$(PYTHON_ENV) $(PYTHON) -m pytest -q python/tests --ignore python/tests/test_jax.py
	$(PYTHON_ENV) $(PYTHON) -m pytest -q python/tests/test_jax.py
	$(PYTHON_ENV) $(PYTHON) -m pytest -q proof

test-opinfo: build $(PYTHON) ## Prove ATen's rules on all of PyTorch's OpInfo database [peers]
	DISTATTR_OPINFO=all $(PYTHON_ENV) $(PYTHON) -m pytest -q -rP proof/test_opinfo.py

bench-training: build $(PYTHON) ## Time a training step against DTensor and FSDP2 [peers]
	$(PYTHON_ENV) $(PYTHON) bench/training.py

# One run of mypy cannot take two files called train.py.
MYPY = $(PYTHON) -m mypy --config-file python/pyproject.toml python/distattr

lint-python: $(PYTHON) ## Run ruff and mypy [peers]
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check python examples bench proof
	$(MYPY) $(filter-out examples/jax/%,$(wildcard examples/*/*.py)) bench/*.py
	$(MYPY) examples/jax/*.py python/setup.py
