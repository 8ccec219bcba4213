"""ONNX Runtime with all its optimisations, on the model as neonish exports it."""

import tempfile
from pathlib import Path

import onnxruntime

from benchmarks import networks
from benchmarks.runners.ours import build
from neonish.backends import gen_backend


def infer(turns, threads, name, batch_size):
    network = networks.find(name, batch_size)
    gen_backend("cpu", rng_seed=0)
    model = build(name)[0]
    model.initialize(network.in_shape)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    with tempfile.TemporaryDirectory() as folder:
        model.export_onnx(path := str(Path(folder) / "model.onnx"))
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    feed = {session.get_inputs()[0].name: network.random_batches()[0][0]}
    for steps in turns:
        for _ in range(steps):
            session.run(None, feed)
