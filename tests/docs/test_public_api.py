"""Scripts that use the public names and flags keep working, and the reference is current."""

import re

import pytest

from neonish.layers import GPT
from neonish.models import Model
from tests.conftest import ROOT
from tests.docs import promises, public, record, reference

HOW_TO_RECORD = "run `python -m tests.docs.record`, and commit what it writes"


def test_every_recorded_name_still_takes_the_same_calls():
    assert promises.broken_names(public.recorded_names()) == []


def test_every_recorded_flag_still_takes_the_same_values():
    assert promises.broken_flags(promises.recorded_flags()) == []


@pytest.mark.parametrize("path", record.FILES, ids=lambda path: path.name)
def test_the_generated_files_are_current(path):
    if path.read_text(encoding="utf-8") != record.FILES[path]():
        pytest.fail(f"{path.name} is behind the code. To record additions, {HOW_TO_RECORD}.")


def test_every_public_name_has_a_docstring():
    ours = [entry for entry in public.entries() if public.is_in_package(entry.item)]
    assert [entry.path for entry in ours if not reference.docstring(entry.item)] == []


def test_every_module_that_declares_public_names_is_listed():
    declaring = {
        ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for file in (ROOT / "neonish").rglob("*.py")
        if re.search("^__all__", file.read_text(encoding="utf-8"), re.MULTILINE)
    }
    assert declaring == set(public.MODULES)


def test_a_removed_name_or_flag_is_noticed():
    recorded = {
        "neonish.ops.gone": "(x)",
        "neonish.layers.Linear.gone": "",
        "neonish.ops.exp": "(y)",
    }
    assert promises.broken_names(recorded) == [
        "neonish.ops.gone is gone",
        "neonish.layers.Linear.gone is gone",
        "neonish.ops.exp no longer takes y",
    ]
    assert promises.broken_flags({"neonish train --gone": {}}) == ["neonish train --gone is gone"]


def test_a_method_may_move_to_a_base_class():
    assert "features" not in vars(GPT)
    assert promises.broken_names({"neonish.layers.GPT.features": "(ids)"}) == []


def test_a_member_is_public_only_by_choice():
    assert Model.fit.__doc__ and Model.training_step.__doc__
    assert "neonish.models.Model.fit" in public.signatures()
    assert "neonish.models.Model.training_step" not in public.signatures()


@pytest.mark.parametrize(
    ("now", "problem"),
    [
        ("(a, b=1, *, c=2, **options)", None),
        ("(a=0, b=1, d=3, c=2, *, e=4, **others)", None),
        ("(a, beta=1, *, c=2, **options)", "no longer takes b"),
        ("(a, b=1, *, c=2)", "no longer takes **kwargs"),
        ("(a, d=3, b=1, *, c=2, **options)", "takes its arguments in another order"),
        ("(a, *, b=1, c=2, **options)", "takes its arguments in another order"),
        ("(a, b, *, c=2, d, **options)", "now requires b, d"),
        ("(a, b=1, *, c=3, **options)", "has another default for c"),
        ("", "is no longer called"),
    ],
)
def test_which_signatures_are_compatible(now, problem):
    assert promises.signature_problem("(a, b=1, *, c=2, **options)", now) == problem


@pytest.mark.parametrize(
    ("before", "now", "problem"),
    [
        (None, {}, None),
        ({"choices": ["a"]}, {"choices": ["a", "b"], "nargs": "?"}, None),
        (None, {"required": True}, "is new, and required"),
        ({}, {"required": True}, "is now required"),
        ({"default": 1}, {"default": 2}, "has another default"),
        ({"nargs": 0}, {}, "takes another number of values"),
        ({"choices": ["a", "b"]}, {"choices": ["a"]}, "has fewer choices"),
        ({}, {"choices": ["a"]}, "has fewer choices"),
    ],
)
def test_which_flags_are_compatible(before, now, problem):
    assert promises.flag_problem(before, now) == problem
