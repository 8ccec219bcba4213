"""The recorded names, signatures and flags, and the rules for changing them."""

import ast
import json
from pathlib import Path
from typing import NamedTuple

from tests.docs import public

FLAGS = Path(__file__).with_name("public_flags.txt")


def names_text():
    return "".join(f"{path}{text}\n" for path, text in sorted(public.signatures().items()))


def flags_text():
    return "".join(
        f"{flag} {json.dumps(facts)}\n" for flag, facts in sorted(public.flags().items())
    )


def recorded_flags():
    lines = (line.partition(" {") for line in FLAGS.read_text(encoding="utf-8").splitlines())
    return {flag: json.loads("{" + rest) for flag, _, rest in lines}


class Parameters(NamedTuple):
    by_position: list[str]
    by_keyword: set[str]
    defaults: dict[str, str]
    stars: set[str]

    @classmethod
    def parse(cls, signature):
        args = ast.parse(f"def f{signature}: pass").body[0].args
        ordered = [arg.arg for arg in args.posonlyargs + args.args]
        defaults = dict(zip(ordered[::-1], args.defaults[::-1], strict=False))
        defaults |= zip((arg.arg for arg in args.kwonlyargs), args.kw_defaults, strict=True)
        return cls(
            ordered,
            {arg.arg for arg in args.args + args.kwonlyargs},
            {name: ast.unparse(value) for name, value in defaults.items() if value},
            {text for text, arg in (("*args", args.vararg), ("**kwargs", args.kwarg)) if arg},
        )

    @property
    def required(self):
        return {*self.by_position, *self.by_keyword} - self.defaults.keys()


def signature_problem(before, now):
    """Why a call that suits `before` could fail with `now`, or mean something else."""
    if not before or not now:
        return "is no longer called" if before else None
    old, new = Parameters.parse(before), Parameters.parse(now)
    if lost := (old.by_keyword - new.by_keyword) | (old.stars - new.stars):
        return f"no longer takes {', '.join(sorted(lost))}"
    kept = None if "*args" in old.stars else len(old.by_position)
    if new.by_position[:kept] != old.by_position:
        return "takes its arguments in another order"
    if added := new.required - old.required:
        return f"now requires {', '.join(sorted(added))}"
    if changed := [name for name, value in old.defaults.items() if new.defaults[name] != value]:
        return f"has another default for {', '.join(sorted(changed))}"
    return None


def flag_problem(before, now):
    """Why a command line that suits `before` could fail with `now`, or mean something else."""
    if before is None:
        return "is new, and required" if now.get("required") else None
    if now is None:
        return "is gone"
    if now.get("required") and not before.get("required"):
        return "is now required"
    if now.get("default") != before.get("default"):
        return "has another default"
    wider = {(None, "?"), (None, "+"), (None, "*"), ("?", "*"), ("+", "*")}
    counts = before.get("nargs"), now.get("nargs")
    if counts[0] != counts[1] and counts not in wider:
        return "takes another number of values"
    if "choices" in now and not ("choices" in before and {*before["choices"]} <= {*now["choices"]}):
        return "has fewer choices"
    return None


def broken_names(recorded):
    current, broken = public.signatures(), []
    for path, before in recorded.items():
        problem = signature_problem(before, current[path]) if path in current else "is gone"
        if problem:
            broken.append(f"{path} {problem}")
    return broken


def broken_flags(recorded):
    current = json.loads(json.dumps(public.flags()))
    commands = {flag.rpartition(" ")[0] for flag in recorded}
    return [
        f"{flag} {problem}"
        for flag in sorted(recorded | current)
        if flag.rpartition(" ")[0] in commands
        and (problem := flag_problem(recorded.get(flag), current.get(flag)))
    ]
