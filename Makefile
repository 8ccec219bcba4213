# Each target first sets up what it needs in .venv. ARGS goes to the command:
#   make train ARGS="--model mnist-cnn --data mnist -e 3"
#   make test ARGS="tests/ops -k conv2d"
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: train test test-installs test-aarch64 test-avx512 sanitize lint bench peers pycuda clean

train: $(VENV)/.installed
	$(BIN)/python train.py $(ARGS)

# The comparisons with PyTorch and NVIDIA's headers are skipped until `make peers` has installed
# them. The cores are shared among several test processes, so waiting threads must not spin.
test: $(VENV)/.installed-test
	OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 \
		$(BIN)/python -m pytest -q -rfEs -n logical --maxprocesses 8 --dist worksteal $(ARGS)

# A wheel, a git URL and each extra, in new environments. ARGS names the Pythons.
test-installs:
	$(PYTHON) -m tests.installs $(ARGS)

# Training and the op suite under QEMU. The script lists the Debian packages that it needs.
test-aarch64:
	PYTHON=$(PYTHON) .ci/aarch64 $(ARGS)

# The kernels' tests with the vector width and the tile shapes of AVX-512, on any CPU with AVX2.
KERNEL_TESTS := tests/ops/test_backends.py tests/mkl tests/generation/test_gemv.py \
	tests/generation/test_int8.py tests/generation/test_tokens.py
test-avx512:
	NEONISH_ISA=emulated-avx512 $(MAKE) test ARGS='--backends mkl $(KERNEL_TESTS) $(ARGS)'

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

# PyCUDA, for the gpu backend, without a CUDA toolkit or a driver: NVIDIA's wheels have the headers,
# and an empty library stands for the driver while linking. The wheel is left in dist.
PYCUDA_BUILD := $(abspath build/pycuda)
pycuda: | $(BIN)/python
	rm -rf $(PYCUDA_BUILD) && $(BIN)/python -m venv $(PYCUDA_BUILD)
	cd $(PYCUDA_BUILD) && . bin/activate \
		&& pip install --quiet numpy setuptools wheel \
			$(foreach part,runtime profiler-api crt,"nvidia-cuda-$(part)==13.0.*") \
		&& pip download --quiet --no-deps --no-build-isolation pycuda \
		&& tar xf pycuda-*.tar.gz && cd pycuda-*/ \
		&& $(CC) -shared -Wl,-soname,libcuda.so.1 -o libcuda.so -x c /dev/null \
		&& printf '%s\n' "CUDA_ROOT = '$$(echo $(PYCUDA_BUILD)/lib/*/site-packages/nvidia/cu13)'" \
			"CUDADRV_LIB_DIR = ['$$PWD']" "CUDART_LIBNAME = []" "CUDA_ENABLE_CURAND = False" \
			> siteconf.py \
		&& LDFLAGS=-Wl,--no-as-needed pip wheel --quiet --no-deps --no-build-isolation -w .. .
	mkdir -p dist && cp $(PYCUDA_BUILD)/pycuda-*.whl dist
	$(BIN)/python -m pip install --quiet $(PYCUDA_BUILD)/pycuda-*.whl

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
