"""The mistakes that are easy to make in a new C kernel get errors that say what to change."""

import pytest

from neonish.backends.mkl.calls import signature_of
from neonish.backends.mkl.compilers import CompileError
from neonish.backends.mkl.toolchain import source


def written(folder, text):
    (folder / "new.c").write_text(text, encoding="utf-8")
    return source(str(folder / "new.c"))


def struct_with(folder, fields):
    text = f"typedef struct {{\n{fields}\n}} args;\nvoid run(const args *a) {{}}\n"
    return signature_of(written(folder, text), "run").struct


@pytest.mark.parametrize(
    "field", ["int width", "float scale", "unsigned char *x", "i64 shape[2][3]", "i64 shape[N + 1]"]
)
def test_a_field_that_cannot_be_filled_is_named(tmp_path, field):
    with pytest.raises(TypeError, match=r"args of .*new\.c declares .* an i64, a double") as caught:
        struct_with(tmp_path, f"i64 rows;\n{field};")
    assert f"`{field}`" in str(caught.value)


def test_fields_may_have_comments_of_both_kinds(tmp_path):
    struct = struct_with(tmp_path, "const float* x; // in; {rows}\nfloat *y; /* out */ i64 n[2];")
    assert [name for name, _ in struct._fields_] == ["x", "y", "n"]


def test_openmp_without_our_header_is_not_blamed_on_the_cache(mkl, tmp_path, monkeypatch):
    monkeypatch.setenv("NEONISH_CACHE", str(tmp_path / "cache"))
    text = "void run(int *x) {\n#pragma omp parallel for\nfor (int i = 0; i < 9; i++) x[i] = i; }\n"
    with pytest.raises(CompileError, match=r'new\.c must include "vector\.h"'):
        mkl.need_compiler().library(written(tmp_path, text))
