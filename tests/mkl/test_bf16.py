"""bf16 on `mkl`: on the instructions that this CPU has, and on the emulation of both sets."""

import itertools
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from neonish import BackendUnavailable, NumericalError, autograd, check, ops
from neonish.backends import create_backend, known_answers, reference
from neonish.backends.mkl import bf16, machine
from neonish.backends.mkl.conv.methods import direct_method
from neonish.backends.mkl.conv.problem import read
from neonish.backends.mkl.kernels.conv import convolution
from neonish.backends.mkl.toolchain import Toolchain, source
from neonish.checking.audit import run_audited
from neonish.checking.rounding import nearest_bfloat16
from neonish.cli import main
from neonish.compiler.function import CompiledFunction
from neonish.consistency.reproducer import replay, save_reproducer
from neonish.core.graph import Node, Value
from neonish.core.layout import CONTIGUOUS
from neonish.data import ArrayIterator
from neonish.layers import GPT, Activation, Affine, Conv, GeneralizedCost, Pooling
from neonish.models import Model
from neonish.optimizers import GradientDescentMomentum
from neonish.transforms import CrossEntropyMulti, Rectlin, Softmax
from tests.consistency import planting
from tests.mkl import bochs
from tests.mkl.support import assert_close, run_kernel, start
from tests.mkl.test_convolutions import SHAPES, TAILS, convolution_nodes

FLAGS = set(machine.cpu_field("flags").split() if machine.choose_isa().name == "avx512" else ())
SETS = [name for name, one in bf16.BY_NAME.items() if one.needs <= FLAGS]
SETS += ["bochs-amx", "bochs-avx512"] if bochs.COMMAND else []


@pytest.fixture(params=SETS)
def backend(request, monkeypatch, tmp_path):
    if request.param.startswith("bochs-"):
        return bochs.BochsBackend(tmp_path, request.param.removeprefix("bochs-"))
    monkeypatch.setenv("NEONISH_BF16", request.param)
    return start(precision="bf16", rng_seed=0)


@pytest.fixture
def emulated(monkeypatch):
    monkeypatch.setenv("NEONISH_BF16", "emulated-avx512")
    with start(precision="bf16", rng_seed=0, threads=2) as backend:
        yield backend


def drawn(node):
    rng = np.random.RandomState(0)
    return [rng.standard_normal(v.shape).astype(v.dtype) for v in node.inputs]


@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize("transpose_a", [False, True])
def test_a_gemm_is_exact_for_its_rounded_operands(backend, transpose_a, transpose_b):
    attrs = {"transpose_a": transpose_a, "transpose_b": transpose_b}
    for *stack, m, n, k in (
        (9, 1, 16),
        (53, 71, 75),
        (300, 9, 1101),
        (10, 333, 600),
        (3, 33, 17, 31),
    ):
        shapes = (m, k)[:: 1 - 2 * transpose_a], (k, n)[:: 1 - 2 * transpose_b], (m, n)
        *inputs, y = (Value((*stack, *shape), backend.dtype) for shape in shapes)
        node = Node("matmul", tuple(inputs), (y,), attrs)
        with backend.lowering_all():
            kernel = backend.kernel_for(node, (CONTIGUOUS, CONTIGUOUS))
        arrays = drawn(node)
        (expected,) = reference.evaluate(node, list(map(nearest_bfloat16, arrays)), widen=True)
        assert_close(run_kernel(backend, node, kernel, arrays)[0], expected, f"{node.inputs}", 1e-6)


@pytest.mark.parametrize("shape", ["3x3-many-channels", "first-layer", "1x1", "1x1-strided"])
def test_a_convolution_is_exact_for_its_rounded_operands(backend, shape):
    for node in convolution_nodes(backend, SHAPES[shape], TAILS["none"]):
        problem, arrays = read(node)[0], drawn(node)
        rounded = [*map(nearest_bfloat16, arrays[:2]), *arrays[2:]]
        planar = problem.channels <= 8 and not problem.transposed
        method = replace(direct_method(problem, planar, backend.lanes), bf16=backend.bf16)
        got = run_kernel(backend, node, convolution(backend, node, method), arrays)[0]
        assert_close(got, reference.evaluate(node, rounded, widen=True)[0], problem.op, 1e-6)


@pytest.mark.parametrize("tokens", ["random", "equal"])
def test_attention_and_its_gradient_pass_the_audit(backend, tokens):
    rng, shape = np.random.default_rng(0), (1, 2, 53, 40)
    arrays = rng.standard_normal((4, *shape), np.float32)
    arrays = arrays if tokens == "random" else np.broadcast_to(arrays[:, :, :, :1], arrays.shape)

    def step(dy, *qkv):
        for tensor in qkv:
            tensor.attach_grad()
        with autograd.record():
            y = ops.scaled_dot_product_attention(*qkv, is_causal=True)
        return y, *autograd.gradients(y, qkv, dy)

    with backend.lowering_all():
        program, leaves = CompiledFunction(step, backend).prepare(*map(np.array, arrays))
    run_audited(program, leaves)
    assert sum(one.kernel.rounds_operands for one in program.plan.launchers) == 2
    expected = CompiledFunction(step, create_backend("cpu"))(*map(np.array, arrays))
    for got, exact in zip(program.results, expected, strict=True):
        np.testing.assert_allclose(got.get(), exact.get(), rtol=0.02, atol=0.04)


def test_every_kind_of_number_is_rounded_as_ml_dtypes_does(backend):
    words = [0x3F808000, 0x3F818000, 0x3F808001, 0x7F7FFFFF, 0xFF800000, 0x7F800001, 0x7FFFFFFF]
    a = np.zeros((16, 16), np.float32)
    a[: len(words), 0] = np.array(words, np.uint32).view(np.float32)
    with backend.lowering_all(), np.errstate(invalid="ignore"):
        got = ops.matmul(backend.array(a), backend.ones((16, 16))).get()
        np.testing.assert_array_equal(got[:, 0], nearest_bfloat16(a[:, 0]))


def test_the_known_answers_are_those_of_bf16_kernels(backend):
    with backend.lowering_all():
        assert known_answers.first_wrong_answer(backend, known_answers._bf16_questions()) is None
        assert sum(kernel.rounds_operands for kernel in backend._chosen.values()) == 3


def test_a_long_sum_does_not_stall_at_256(emulated):
    with emulated.lowering_all():
        assert (emulated.ones((16, 70_001)) @ emulated.ones((70_001, 16))).get().min() == 70_001


def training(batches=2):
    rng = np.random.default_rng(0)
    x, labels = rng.standard_normal((32 * batches, 3, 16, 16)), rng.integers(3, size=32 * batches)
    block = {"batch_norm": True, "activation": Rectlin()}
    layers = [
        Conv((3, 3, 64), padding=1, name="stem", **block),
        Conv((3, 3, 64), padding=1, name="winograd", **block),
        Conv((1, 1, 64), name="pointwise", **block),
        Conv((3, 3, 64), strides=2, name="strided", **block),
        Pooling(2),
        Affine(128, activation=Rectlin(), name="dense"),
        Affine(3, activation=Softmax(), name="out"),
    ]
    data = ArrayIterator(x.astype(np.float32), labels, nclass=3, batch_size=32)
    return (
        Model(layers),
        data,
        GeneralizedCost(CrossEntropyMulti()),
        GradientDescentMomentum(0.01, 0.9),
    )


def test_each_layer_takes_what_pays_and_passes_the_check(emulated):
    names, kernel_for = {}, emulated.kernel_for

    def noted(node, offered):
        kernel = kernel_for(node, offered)
        if gemms := [m for m in node.members if m.op in ("conv2d", "linear")]:
            names[gemms[0].origin.layers[0].partition("_")[0]] = kernel.name
        return kernel

    emulated.kernel_for = noted
    report = check(*training(batches=1), backends=[emulated], steps=1)
    assert report.ok, str(report)
    assert {name for name in names if names[name].endswith("bf16")} >= {"pointwise", "dense"}
    assert names["winograd"].startswith("winograd") and not names["out"].endswith("bf16")


@pytest.mark.parametrize("layer", ["pointwise", "winograd"])
def test_the_audit_sees_an_error_far_below_the_rounding(emulated, tmp_path, layer):
    planting.plant(emulated, "conv2d", layer, "fprop", planting.scaled(1.0005))
    model, *rest = training()
    with pytest.raises(NumericalError) as raised:
        model.fit(*rest, num_epochs=1)
    assert ("bf16" in raised.value.fault.kernel) == (layer == "pointwise")
    save_reproducer(raised.value.fault, tmp_path / "fault.h5")
    assert replay(tmp_path / "fault.h5", backend=emulated).first


def test_a_transformer_with_its_epilogues_passes_the_check(emulated):
    ids = np.random.default_rng(0).integers(40, size=(2, 33), dtype=np.int32)
    model = Model([GPT(40, width=32, heads=2, depth=1, max_length=32), Activation(Softmax())])
    with emulated.lowering_all():
        batches = [(ids[:, :-1], ids[:, 1:])]
        report = check(model, batches, *training()[2:], backends=[emulated], steps=2)
        names = {kernel.name for kernel in emulated._chosen.values()}
    assert report.ok, str(report)
    assert {"blocked_gemm:bf16", "blocked_attention:bf16"} <= names


def test_equal_operands_that_all_round_one_way_are_no_fault(emulated):
    a = np.full((64, 512), 1 + 2.0**-8, np.float32)
    program, arrays = CompiledFunction(ops.linear, emulated).prepare(a, a)
    run_audited(program, arrays)
    assert (program.results[0].get() == 512).all()


def test_the_command_line_trains_and_checks_in_it(monkeypatch, capsys):
    monkeypatch.setenv("NEONISH_BF16", "emulated-avx512")
    assert not main(["train", "--model", "mlp", "--precision", "bf16", "-e", "1"])
    assert "bf16" in capsys.readouterr().out
    assert not main(["check", "--model", "mlp", "--precision", "bf16", "--steps", "1"])
    assert "bf16" in capsys.readouterr().out


@pytest.mark.parametrize(("flags", "shown"), [([], "bf16"), (["--precision", "fp32"], "float32")])
def test_a_resumed_run_keeps_its_precision(monkeypatch, capsys, tmp_path, flags, shown):
    monkeypatch.setenv("NEONISH_BF16", "emulated-avx512")
    command = ["train", "-b", "mkl", "-s", str(tmp_path / "run.h5")]
    assert not main([*command, "--model", "mlp", "--precision", "bf16", "-e", "1"])
    capsys.readouterr()
    assert not main([*command, "--resume", "-e", "2", *flags])
    (line,) = (x for x in capsys.readouterr().out.splitlines() if x.startswith("Backend"))
    assert line.endswith(shown)


def test_tuning_does_not_swap_the_kernels_that_the_start_tests(monkeypatch):
    monkeypatch.setenv("NEONISH_BF16", "emulated-avx512")  # which float32 beats
    monkeypatch.setattr(known_answers, "_passed", set())
    assert create_backend("mkl", precision="bf16", tune=True).tune


def test_torch_compile_takes_it_as_an_option(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("NEONISH_BF16", "emulated-avx512")
    module, x = torch.nn.Linear(256, 128, bias=False), torch.full((256, 256), 1 + 2.0**-10)
    torch.nn.init.ones_(module.weight)
    options = {"precision": "bf16", "strict": True}
    y = torch.compile(module, backend="neonish", options=options)(x)
    y.sum().backward()
    assert y.dtype == torch.float32 and (y == 256).all() and (module.weight.grad == 256).all()


def test_a_difference_from_pytorch_names_the_rounding(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("NEONISH_BF16", "emulated-avx512")
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(256, 128), torch.nn.BatchNorm1d(128))
    fast = torch.compile(module, backend="neonish", options={"precision": "bf16"})
    with pytest.raises(NumericalError, match="rounding to bf16"):
        fast(torch.randn(256, 256) + 2000)


def test_the_start_refuses_instructions_that_round_wrongly(emulated, monkeypatch):
    monkeypatch.setattr(known_answers, "_passed", set())
    monkeypatch.setattr(bf16.Bf16, "macros", {})  # so the kernels do not round at all
    monkeypatch.setattr(known_answers, "_quick_questions", list)
    with pytest.raises(known_answers.WrongAnswer, match="matmul gives"):
        create_backend("mkl", precision="bf16")


@pytest.mark.parametrize(
    ("flags", "isa", "is_allowed", "outcome"),
    [
        ("avx2", "avx2", True, "Elder lacks avx512_bf16"),
        ("avx512_bf16", "avx2", True, "held to avx2"),
        ("avx512_bf16", "avx512", False, "^avx512$"),
        ("avx512_bf16 amx_tile amx_bf16", "avx512", True, "^amx$"),
        ("avx512_bf16 amx_tile amx_bf16", "avx512", False, "does not let this process use AMX"),
    ],
)
def test_the_choice_of_instructions(monkeypatch, flags, isa, is_allowed, outcome):
    monkeypatch.delenv("NEONISH_BF16", raising=False)
    monkeypatch.setattr(machine, "cpu_field", {"flags": flags, "model name": "Elder"}.get)
    monkeypatch.setattr(bf16, "_may_use_tiles", lambda: is_allowed)
    if outcome.startswith("^"):
        assert f"^{bf16.choose_bf16(machine.ISAS[isa])}$" == outcome
    else:
        with pytest.raises(BackendUnavailable, match=outcome):
            bf16.choose_bf16(machine.ISAS[isa])


@pytest.mark.parametrize(("name", "word"), [("avx512", "vdpbf16ps"), ("amx", "tdpbf16ps")])
def test_the_real_instructions_compile_with_no_sum_spilled(emulated, monkeypatch, name, word):
    monkeypatch.delenv("NEONISH_CFLAGS", raising=False)  # a sanitizer's flags spill every sum
    toolchain = Toolchain(emulated.need_compiler().compiler, machine.ISAS["avx512"])
    library = toolchain._file(source("bf16_microkernel.c", **bf16.BY_NAME[name].macros))
    command = ["objdump", "-d", "--no-show-raw-insn", library]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert any("vcvtne2ps2bf16" in line for line in lines)
    dots = [i for i, line in enumerate(lines) if word in line]
    between = [lines[i:j] for i, j in itertools.pairwise(dots) if j - i < 12]
    assert between and not any("zmm" in x and "%rsp" in x for run in between for x in run)
