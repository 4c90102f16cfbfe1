PYTHON ?= python3
BIN := .venv/bin
TT_TORCH := .venv/torch-2.11
PIP := $(BIN)/uv pip install --quiet --python $(BIN)/python

.PHONY: install bytecode demo test test-fast test-full lint bench agreement check-install

install: .venv/installed

# The tests also use the newest plugin, and the jax that goes with it.
.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	$(PIP) --compile-bytecode --editable '.[dev]'
	$(PIP) --no-deps --target .venv/new-plugin jax-tt-plugin==0.1.3
	$(PIP) --no-deps --compile-bytecode --target .venv/new-jax jax==0.10.2 jaxlib==0.10.2
	$(BIN)/ttchop setup runtime
	touch $@

# Tenstorrent's torch and Python, for which there is no public torch-xla. pyenv needs the variable.
$(TT_TORCH)/installed: .venv/installed
	PYENV_VERSION=3.12 $(BIN)/uv venv --quiet --clear --no-project --python 3.12 $(TT_TORCH)
	$(BIN)/uv pip install --quiet --python $(TT_TORCH)/bin/python --editable . \
		torch==2.11.0 jax==0.7.1 jaxlib==0.7.1 psutil pytest pytest-timeout
	touch $@

# Where PYTHONDONTWRITEBYTECODE is set, each command and each worker would compile ttchop again.
bytecode: install
	$(BIN)/python -m compileall -q ttchop cache

# The model has a failure on purpose, which is exit code 1.
demo: install
	$(BIN)/ttchop build examples/running_max.py --depth fit --dir out/demo; test $$? -eq 1

test: bytecode
	$(BIN)/pytest -rs -m 'not full' -n 3 --dist loadfile

test-full: bytecode $(TT_TORCH)/installed
	$(TT_TORCH)/bin/pytest -rs tests/torch_alone
	$(BIN)/pytest -rs -m full

test-fast: bytecode
	$(BIN)/pytest -m 'not slow' -n 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# ARGS are further flags, as in ARGS='--only qwen3 --rounds 3'.
bench: bytecode
	$(BIN)/python -m benchmarks $(ARGS)

# ttchop takes each variable that starts with TT for a setting of the toolchain, and puts it in the keys.
unexport TT_XLA

# ARGS are further flags, as in ARGS='--only resnet --only t5'.
agreement: install
	$(if $(and $(TT_XLA),$(ZOO)),,$(error name both checkouts: make agreement TT_XLA=DIR ZOO=DIR))
	$(PIP) --requirements benchmarks/agreement/requirements.txt
	$(BIN)/python -m benchmarks.agreement --tt-xla $(TT_XLA) --zoo $(ZOO) $(ARGS)

check-install: install
	$(BIN)/python tests/check_install.py
