"""docs/api.md, made from the signatures and docstrings of the public names."""

import inspect
import re
import sys
import textwrap

from tests.docs import public

INTRODUCTION = """\
# API reference

<!-- Generated from the code by `python -m tests.docs.record`. Edit the docstrings, not this. -->

These are the public names, and the tests hold them to these arguments and defaults. Whatever is not
listed may change: other members, kernel names, graphs and the protocol that a backend implements. A
class also has the members of its base class. neon's [module paths](from-neon.md) lead to the same
objects.
"""


def docstring(item):
    """Its own, and not one that it inherits or that Python made up."""
    text = (vars(item).get("__doc__") if inspect.isclass(item) else item.__doc__) or ""
    is_made_up = inspect.isclass(item) and text.startswith(f"{item.__name__}(")
    return "" if is_made_up else inspect.cleandoc(text)


def _escaped(text):
    """Outside code spans, what Markdown would take for emphasis, HTML or a link is plain text."""
    parts = re.split(r"(`[^`]*`)", text)
    parts[::2] = (re.sub(r"\*(?=\S)|(?<=\S)\*|<(?=\w)|\](?=\()", r"\\\g<0>", p) for p in parts[::2])
    return "".join(parts)


def _paragraph(text):
    if text.lstrip().startswith(">>>"):
        return f"```pycon\n{textwrap.dedent(text)}\n```"
    if text.startswith("    "):
        return f"```text\n{textwrap.dedent(text)}\n```"
    if text.startswith("Args:\n"):
        items = re.split(r"\n {4}(?=\S)", text)[1:]
        pairs = (" ".join(item.split()).split(": ", 1) for item in items)
        return "\n".join(f"- `{name}`: {_escaped(meaning)}" for name, meaning in pairs)
    return _escaped(text)


def _paragraphs(item):
    return [_paragraph(text) for text in docstring(item).split("\n\n") if text]


def _list(items):
    """A line for each, and one for all those that have no docstring."""
    lines, plain = [], []
    for name, item in items.items():
        call = f"`{name}{public.signature(item)}`"
        if item is not None and (paragraphs := _paragraphs(item)):
            lines.append(
                "- " + textwrap.indent(f"**{call}**: " + "\n\n".join(paragraphs), "  ")[2:]
            )
        else:
            plain.append(call)
    return "\n".join([*lines, f"- {', '.join(plain)}"] if plain else lines)


def _entry(entry):
    item = entry.item
    head = f"`{entry.name}{public.signature(item)}`"
    if inspect.isclass(item):
        names = {id(other.item): other.name for other in reversed(public.entries())}
        base = next((names[id(base)] for base in item.__mro__[1:] if id(base) in names), None)
        head = f"class {head}" + (
            f", a kind of `{base}`" if base not in (None, "NervanaObject") else ""
        )
    members = _list(public.members(entry))
    return [f"### {entry.name}", head, *_paragraphs(item), members and f"Members:\n\n{members}"]


def _module(name, entries):
    own = [
        entry for entry in entries if entry.home == entry.path and public.is_in_package(entry.item)
    ]
    others = [
        f"`{entry.name}`" + (f" (`{entry.home}`)" if entry.home != entry.path else "")
        for entry in entries
        if entry.path not in {one.path for one in own}
    ]
    parts = [f"## {name}", _paragraphs(sys.modules[name])[0]]
    parts.append(f"It also has {', '.join(others)}." if others else "")
    if all(inspect.isfunction(entry.item) for entry in own):  # a heading for each would bury them
        return [*parts, _list({entry.name: entry.item for entry in own})]
    return parts + [part for entry in own for part in _entry(entry)]


def page():
    names = dict.fromkeys(entry.module for entry in public.entries() if entry.home == entry.path)
    links = (f"[{name.removeprefix('neonish.')}](#{name.replace('.', '')})" for name in names)
    parts = [INTRODUCTION.rstrip(), " ·\n".join(links)]
    for name in names:
        parts += _module(name, [entry for entry in public.entries() if entry.module == name])
    return "\n\n".join(filter(None, parts)) + "\n"
