"""NVRTC compiles our kernels for real cards. That needs none to be present."""

import re
import subprocess
from importlib import metadata, resources

import pytest

from neonish.backends.gpu import nvrtc
from neonish.backends.gpu.source import KERNEL, TranslationUnit, read_file, specialise
from neonish.models.workloads import WORKLOADS
from tests.gpu import survey
from tests.gpu.emulator.kernels import joined, symbol


@pytest.fixture(autouse=True)
def needs_nvrtc():
    pytest.importorskip("cuda.bindings")
    pytest.importorskip("ml_dtypes")
    try:
        nvrtc.version()
    except RuntimeError as error:
        pytest.skip(f"NVRTC is not installed: {error}")


_compiled = set()


def assert_all_compile(sources):
    """Each new variant of a kernel for sm_90, and one variant of each for sm_80."""
    new = sorted(set(sources) - _compiled)
    one_of_each = list({source.name: source for source in new}.values())
    for architecture, chosen in (("sm_90", new), ("sm_80", one_of_each)):
        cubin = nvrtc.cubin(
            TranslationUnit("kernels", joined(chosen), (), contract=False), architecture
        )
        assert all(f".text.{symbol(source)}".encode() in cubin for source in chosen)
    _compiled.update(new)


def kernels_of(names, precision):
    kernels = [kernel for name in names for kernel in survey.kernels_of_workload(name, precision)]
    assert "reference" not in {kernel.name for kernel in kernels}
    return kernels


@pytest.mark.parametrize("precision", ["fp32", "bf16"])  # tf32 has the kernels of fp32
def test_every_kernel_of_every_workload(precision):
    assert_all_compile(survey.sources_of(kernels_of(WORKLOADS, precision)))


def test_fp16():
    """Its kernels are those of bf16 with another storage type, and those of the loss scale."""
    assert_all_compile(survey.sources_of(kernels_of(["digits-cnn"], "fp16")))


def test_every_expression_and_every_kernel_that_the_op_cases_can_reach():
    features = {}
    for nodes in survey.kernels_of_cases().values():
        for node, kernels in nodes:
            for source in survey.sources_of(kernels):
                features.setdefault(source, {source.name}).update(m.op for m in node.members)
    done = {source.name for source in _compiled} - {"elementwise"}
    features = {source: found for source, found in features.items() if source.name not in done}
    ordered = specialise(read_file("indexing.cu"), "scatter_add_in_order", INDEX="int")
    assert_all_compile([*survey.covering(features), ordered])


def test_no_kernel_of_the_package_is_left_out():
    """Those that neither a workload nor an op case reaches need a test of their own."""
    reached = {"scatter_add_in_order"}
    for nodes in survey.kernels_of_cases().values():
        reached.update(s.name for _, kernels in nodes for s in survey.sources_of(kernels))
    files = (resources.files("neonish.backends.gpu") / "cu").iterdir()
    written = {name for file in files for name, _ in KERNEL.findall(file.read_text())}
    assert len(written) > 20 and written <= reached


#: Kernels of resnet20's bf16 step, by name, and what tells the variant from the others
DISASSEMBLED = {
    "batch_moments": "",
    "batch_norm_param_grads": "",
    "sum": "LANES 4",
    "elementwise": "(batch_norm(",
    "elementwise_batch": "",
    "pack_filter_batch": "BFloat T",
}


def variant(name):
    sources = survey.sources_of(survey.kernels_of_workload("resnet20", "bf16"))
    return next(s for s in sources if s.name == name and DISASSEMBLED[name] in s.text)


@pytest.fixture(scope="module")
def sass(tmp_path_factory):
    """The opcodes of each for sm_90, as one string."""
    try:
        files = metadata.files("nvidia-cuda-nvdisasm")
    except metadata.PackageNotFoundError:
        pytest.skip("nvidia-cuda-nvdisasm is not installed")
    sources, path = list(map(variant, DISASSEMBLED)), tmp_path_factory.mktemp("sass") / "cubin"
    path.write_bytes(nvrtc.cubin(TranslationUnit("kernels", joined(sources), (), True), "sm_90"))
    tool = next(file.locate() for file in files if file.name == "nvdisasm")
    listing = subprocess.check_output([tool, "--print-code", path], text=True)
    sections = re.findall(r"(?ms)^\.text\.(\w+)_[0-9a-f]{16}:(.*?)(?=^\.text|\Z)", listing)
    opcode = re.compile(r"/\*[0-9a-f]{4}\*/\s+(?:@\S+\s+)?([\w.]+)")
    return {name: " ".join(opcode.findall(code)) for name, code in sections}


@pytest.mark.parametrize("name", ["batch_moments", "batch_norm_param_grads", "sum"])
def test_a_reduction_has_four_loads_of_16_bytes_in_flight_and_adds_floats(sass, name):
    assert max(stretch.count("LDG.E.128") for stretch in sass[name].split("BRA")) >= 4
    assert not re.search(r"LDG\.E\.U16|\bD(ADD|MUL|FMA)|\bSTL", sass[name])


@pytest.mark.parametrize("name", ["elementwise", "pack_filter_batch"])
def test_the_hardware_rounds_to_bf16(sass, name):
    assert "F2FP.BF16.F32.PACK_AB" in sass[name]


def test_a_shared_launch_loads_16_bytes_at_a_time_and_keeps_its_job_in_registers(sass):
    assert "LDG.E.128" in sass["elementwise_batch"]
    assert not re.search(r"\b(LD|ST|STL)\b", sass["elementwise_batch"])


def test_a_card_without_bf16_still_converts_it():
    assert b".text.pack_filter_batch" in nvrtc.cubin(variant("pack_filter_batch"), "sm_75")


def test_a_kernel_is_cached_on_disk_and_an_error_shows_the_log(tmp_path, monkeypatch):
    monkeypatch.setenv("NEONISH_CACHE", str(tmp_path))
    source = specialise(read_file("random.cu"), "draw", T="unsigned char", MASK=True)
    cubin = nvrtc.cubin(source, "sm_90")
    assert cubin.startswith(b"\x7fELF") and b".text.draw" in cubin
    assert [path.read_bytes() for path in tmp_path.rglob("*.cubin")] == [cubin]
    with pytest.raises(RuntimeError, match=r'(?s)cannot compile broken.*"nothing" is undefined'):
        nvrtc.cubin(specialise("KERNEL broken(int* x) {\n    *x = nothing;\n}", "broken"), "sm_90")
