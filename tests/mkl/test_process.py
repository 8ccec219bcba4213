"""`mkl` as one tenant of a process: threads, other libraries, forks and the floating-point mode."""

import os
import subprocess
import sys

import numpy as np
import pytest

from neonish import ops, workers
from neonish.backends.mkl import machine
from neonish.core.graph import Value
from neonish.workers import cpus
from tests.mkl.support import start

SCRIPT = """
import os, sys
import numpy as np

def ours():
    from neonish import ops
    from neonish.backends import gen_backend
    be = gen_backend("mkl", threads=2)
    x = be.ones((300, 300))
    assert (ops.relu(x @ x).get() == 300).all()
    y = ops.conv2d(be.ones((4, 32, 9, 9)), be.ones((32, 16, 3, 3)), groups=2)
    assert (y.get() == 144).all()

def theirs():
    import torch
    x = torch.ones(300, 300)
    assert (x @ x == 300).all()
    assert (torch.conv2d(torch.ones(4, 16, 9, 9), torch.ones(16, 16, 3, 3)) == 144).all()

def a_third():
    from sklearn.cluster import KMeans
    assert len(set(KMeans(2, n_init=1).fit_predict(np.arange(40.0).reshape(20, 2)))) == 2

for step in sys.argv[1:]:
    globals()[step]()
from neonish.workers.cpus import loaded_paths
assert len(loaded_paths("libgomp.so") + loaded_paths("libiomp")) == 1, loaded_paths("omp")

if not (child := os.fork()):
    try:
        ours()
    except RuntimeError as error:
        os._exit("'spawn'" not in str(error))
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
ours()
"""


@pytest.mark.parametrize("order", ["ours theirs ours", "theirs a_third ours theirs a_third"])
def test_it_shares_a_process_and_survives_a_fork(order):
    for module in ("torch", "sklearn"):
        pytest.importorskip(module)
    start()
    command = [sys.executable, "-c", SCRIPT, *order.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr


def test_denormals_are_flushed_in_kernels_but_not_afterwards():
    backend = start(threads=2)
    tiny = np.full(100_000, 1e-30, np.float32)
    assert not (backend.array(tiny) * 1e-10).get().any()
    assert (tiny * np.float32(1e-10)).all()


def test_a_smaller_team_in_mid_plan_leaves_the_threads_sound():
    backend = start(threads=5)
    x, w = backend.ones((1, 32, 5, 5)), backend.ones((32, 16, 3, 3))
    with backend:
        for _ in range(3):
            assert (ops.conv2d(x, w, groups=2).get() == 144).all()
            assert np.isinf((1 / backend.zeros(100_000)).get()).all()


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({"self": "0::/a/b", "a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2.5),
        (
            {
                "self": "3:cpu:/x",
                "cpu/cpu.cfs_quota_us": "50000",
                "cpu/cpu.cfs_period_us": "100000",
            },
            0.5,
        ),
        (
            {"self": "3:cpu:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"},
            np.inf,
        ),
        (
            {
                "self": "4:memory:/\n3:cpuacct,cpu:/x",
                "cpu,cpuacct/x/cpu.cfs_quota_us": "300000",
                "cpu,cpuacct/x/cpu.cfs_period_us": "100000",
            },
            3,
        ),
    ],
)
def test_the_quota_is_read_from_both_versions_of_cgroups(tmp_path, files, limit):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert min(cpus.cpu_quotas(tmp_path, tmp_path / "self").values(), default=np.inf) == limit


@pytest.mark.parametrize(("allowed", "quota", "threads"), [(6, 2.5, 2), (6, 0.5, 1), (1, 8, 1)])
def test_default_threads_respect_affinity_and_quota(monkeypatch, allowed, quota, threads):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(9000, 9000 + allowed)))
    monkeypatch.setattr(workers, "cpu_quotas", lambda: {1: quota})
    assert machine.default_threads() == threads


@pytest.mark.parametrize("shift", [2, 300_016, 300_019])
def test_a_large_tensor_is_copied_whole_even_onto_itself(shift):
    backend, count = start(threads=3), 300_003
    expected = np.arange(700_000, dtype=np.float32)
    tensor = backend.array(expected)
    backend.copy(*(tensor.buffer.part(4 * first, 4 * count) for first in (shift, 0)), 4 * count)
    expected[shift : shift + count] = np.arange(count)
    np.testing.assert_array_equal(tensor.get(), expected)


@pytest.mark.parametrize("has_chiplets", [False, True])
@pytest.mark.parametrize(("stride", "offset"), [(1, 0), (2, 0), (1, 1)])
def test_threads_share_the_copy_of_a_large_batch(monkeypatch, has_chiplets, stride, offset):
    monkeypatch.setattr(machine, "has_chiplets", lambda: has_chiplets)
    backend = start(threads=3)
    batch = np.random.default_rng(0).random((331, 203 * stride), np.float32)[:, ::stride]
    target = backend.zeros(batch.size + 64)
    part = target.buffer.part(4 * offset, batch.nbytes)
    backend.feed(part, Value(batch.shape, batch.dtype), batch)
    np.testing.assert_array_equal(target.get(), np.pad(batch.ravel(), (offset, 64 - offset)))
