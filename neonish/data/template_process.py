"""The program that runs a chat template, in a process of its own with limits on time and memory.

Jinja's sandbox keeps a template from files and from Python's internals, but not from looping or
allocating without end. This file is run by its path and imports nothing of neonish, so that it
starts quickly. Each line of its input and output is JSON: first the `Setup`, and then for each
object of variables either {"text": ...} or {"error": ...}.

The dialect is that of transformers: the same whitespace rules, `tojson`, `raise_exception` and
`strftime_now`.
"""

from __future__ import annotations

import json
import re
import resource
import signal
import sys
from datetime import datetime
from functools import cache
from typing import Any, NoReturn, TypedDict

#: A text may be so many characters longer than four times the JSON that it is made from.
_SPARE_CHARACTERS = 1 << 20


class Setup(TypedDict):
    path: list[str]  # the caller's `sys.path`
    template: str
    seconds: float  # of CPU time, for each text
    memory_bytes: int


def main() -> None:
    setup: Setup = json.loads(sys.stdin.readline())
    sys.path[:] = setup["path"]
    environment = _environment()
    compiled = cache(lambda: environment.from_string(_standard(setup["template"])))
    with open("/proc/self/statm", "rb") as sizes:
        used_bytes = int(sizes.read().split()[0]) * resource.getpagesize()
    inherited, hard = resource.getrlimit(resource.RLIMIT_AS)
    limits = {used_bytes + setup["memory_bytes"], inherited} - {resource.RLIM_INFINITY}
    resource.setrlimit(resource.RLIMIT_AS, (min(limits), hard))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, setup["seconds"])  # its signal ends the process
        try:
            reply = {"text": compiled().render(json.loads(line))}
            if len(reply["text"]) > (most := _SPARE_CHARACTERS + 4 * len(line)):
                reply = {"error": f"it writes over {most:,} characters"}
        except MemoryError:
            reply = {"error": f"it needs over {setup['memory_bytes'] >> 20:,} MiB of memory"}
        except Exception as error:  # a template can raise whatever Python's operators do
            reply = {"error": f"{error!s:.500}"}
        print(json.dumps(reply), flush=True)


def _environment() -> Any:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def _standard(template: str) -> str:
    """transformers' `generation` tag marks the answers, and writes its body as it is."""
    return re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", template)


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, this neither escapes HTML nor sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


if __name__ == "__main__":
    main()
