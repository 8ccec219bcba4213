# Each target first sets up what it needs in .venv. ARGS goes to the command:
#   make train ARGS="--model mnist-cnn --data mnist -e 3"
#   make test ARGS="tests/ops -k conv2d"
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: train test sanitize lint bench peers clean

train: $(VENV)/.installed
	$(BIN)/python train.py $(ARGS)

# The comparisons with PyTorch are skipped until `make peers` has installed it. The cores are shared
# among several test processes, so that waiting threads must not spin.
test: $(VENV)/.installed-test
	OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 \
		$(BIN)/python -m pytest -q -n logical --maxprocesses 8 --dist worksteal $(ARGS)

# The C kernels of mkl under AddressSanitizer and UBSan. It needs GCC.
sanitize: $(VENV)/.installed-test
	$(BIN)/python -m tests.mkl.sanitize -q $(ARGS)

lint: $(VENV)/.installed-lint $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: peers
	$(BIN)/python -m benchmarks.train_step $(ARGS)

peers: $(VENV)/.installed-peers

clean:
	rm -rf $(VENV) build dist *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
