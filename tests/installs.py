"""Install neonish as its users do, and run it outside the checkout. This needs the network.

    python -m tests.installs python3.10 python3.14 --extras onnx,plot

Each Python gets a new environment, in which a wheel and then a git URL of the last commit must
train as in a slim container: with no program on the PATH and no libgomp. The first one then tries
each extra, with no other installed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent

_TRAIN = "-m", "neonish", "train", "-b", "mkl", "-e", "2", "--overwrite"
_ESTIMATE = """
from sklearn.datasets import load_iris
from neonish.sklearn import Classifier
data = load_iris(return_X_y=True)
assert Classifier(random_state=0).fit(*data).score(*data) > 0.8
"""
_COMPILE = """
import torch
module, x = torch.nn.Linear(4, 3), torch.ones(2, 4)
y = torch.compile(module, backend="neonish")(x)
y.sum().backward()
torch.testing.assert_close(y, module(x))
torch.testing.assert_close(module.weight.grad, torch.full((3, 4), 2.0))
"""
_LOAD_CUDA = """
import subprocess, sys
from cuda.pathfinder import load_nvidia_dynamic_lib
from neonish.backends.gpu import nvrtc, requirements
requirements.require_packages()
assert nvrtc.version() == "13.0"
for name in "cudnn", "cublasLt", "nccl":
    assert load_nvidia_dynamic_lib(name).abs_path.startswith(sys.prefix)
done = subprocess.run(["neonish", "train", "-b", "gpu", "-e", "1"], capture_output=True, text=True)
refused = "cannot start: there is no NVIDIA driver" in done.stderr
assert not done.returncode or (refused and "Traceback" not in done.stderr), done.stderr
"""
_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: For each extra, Python's arguments for a job that needs it. The first training leaves run.h5.
JOBS = {
    "dist": (*_TRAIN, "--workers", "2"),
    "onnx": ("-m", "neonish", "export", "run.h5", "run.onnx"),
    "plot": ("-m", "neonish", "plot", "run.h5", "-o", "run.png"),
    "tensorboard": (*_TRAIN, "--tensorboard", "events"),
    "sklearn": ("-c", _ESTIMATE),
    "pretrained": ("-m", "neonish", "generate", _CHAT_MODEL, "Hello", "-n", "4"),
    "torch": ("-c", _COMPILE),
    "gpu": ("-c", _LOAD_CUDA),
}


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    if done.returncode:
        sys.exit(f"FAILED: {' '.join(map(str, command))}\n{done.stdout}{done.stderr}")
    return done.stdout


class Environment:
    def __init__(self, python, folder):
        self.folder, self.python = folder, folder / "venv/bin/python"
        output(python, "-m", "venv", folder / "venv")
        (folder / "libgomp.so.1").touch()  # the loader finds this first, and gives up
        self.variables = {k: v for k, v in os.environ.items() if k not in ("CC", "PYTHONPATH")}
        self.variables["NEONISH_CACHE"] = str(folder / "cache")
        self.slim = {"PATH": str(self.python.parent), "LD_LIBRARY_PATH": str(folder)}

    def pip(self, *arguments):
        return output(self.python, "-m", "pip", *arguments, cwd=self.folder, env=self.variables)

    def packages(self):
        return {package["name"] for package in json.loads(self.pip("list", "--format=json"))}

    def run(self, *arguments):
        return output(self.python, *arguments, cwd=self.folder, env=self.variables | self.slim)

    def train(self):
        """Train at full speed, and return what the run was on."""
        found = json.loads(self.run("-m", "neonish", "doctor", "-b", "mkl", "--json"))
        mkl = found["backends"]["mkl"]
        assert not mkl["notes"] and "bundled" in mkl["details"]["the C compiler"], mkl
        assert str(self.folder) in found["system"]["neonish"], found["system"]
        self.run("-W", "error", *_TRAIN, "-s", "run.h5")
        return f"Python {found['system']['python']}, NumPy {mkl['details']['numpy']}"


def check(environment, wheel, extras):
    folder = environment.folder
    for name, source in (("a wheel", wheel), ("a git URL", f"git+{ROOT.as_uri()}@{commit()}")):
        environment.pip("uninstall", "--yes", "neonish")
        environment.pip("install", "--no-compile", source)
        print(f"ok: {name} trains on {environment.train()}", flush=True)
    plain = environment.packages()
    for extra in extras:
        if extra == "gpu":  # the documented way for a machine without a CUDA toolkit
            output("make", "-C", folder / "clone", "pycuda", f"VENV={folder}/venv")
        environment.pip("install", "--no-compile", f"{wheel}[{extra}]")
        environment.run(*JOBS[extra])
        environment.pip("uninstall", "--yes", *(environment.packages() - plain))
        print(f"ok: the extra {extra} works alone", flush=True)


def commit():
    return output("git", "rev-parse", "HEAD", cwd=ROOT).strip()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pythons", nargs="*", default=[sys.executable], metavar="PYTHON")
    parser.add_argument("--extras", default=",".join(JOBS), help="(default: %(default)s)")
    args = parser.parse_args()
    extras = list(filter(None, args.extras.split(",")))
    if unknown := set(extras) - set(JOBS):
        parser.error(f"there is no job for the extra {unknown.pop()!r}")

    for number, python in enumerate(args.pythons):
        with tempfile.TemporaryDirectory() as folder:
            environment = Environment(python, Path(folder))
            output("git", "clone", "--quiet", ROOT, f"{folder}/clone")
            environment.pip("wheel", "--no-deps", "./clone")
            check(environment, *Path(folder).glob("*.whl"), [] if number else extras)


if __name__ == "__main__":
    main()
