#!/bin/sh
# Install the tested versions of oneMKL and oneDNN into the active Python environment (or that of
# $PYTHON), with neonish's other dependencies, and verify them with a known-answer run.
# Running it again changes nothing.
set -eu

MKL=2026.2.2
MKL_SERVICE=2.8.0
ONEDNN=2023.2.0  # the package's number for oneDNN 3.2

python=${PYTHON:-python3}
project=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)

fail() {
    echo "prepare_mkl.sh: $1" >&2
    exit 1
}

[ $# -eq 0 ] || fail "this takes no arguments; set PYTHON to choose the environment"
command -v "$python" >/dev/null || fail "there is no $python; set PYTHON to a Python 3.10 or later"
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    fail "$("$python" --version 2>&1) is too old; set PYTHON to a Python 3.10 or later"
[ "$(uname -sm)" = "Linux x86_64" ] ||
    fail "these libraries are built for Linux x86_64, not $(uname -sm); -b mkl runs without them"

"$python" -m pip install --quiet numpy h5py pillow tqdm threadpoolctl ml_dtypes narwhals \
    webencodings pooch requests platformdirs ConfigArgParse "ziglang>=0.16,<0.18" \
    "mkl==$MKL" "mkl-service==$MKL_SERVICE" "onednn-cpu-gomp==$ONEDNN" ||
    fail "pip could not install the libraries; is a virtual environment active?"

PYTHONPATH="$project${PYTHONPATH:+:$PYTHONPATH}" "$python" -m neonish doctor -b mkl ||
    fail "the libraries are installed, but the mkl backend does not work; see above"
echo "prepare_mkl.sh: the mkl backend is ready"
