"""Write docs/api.md and the lists of public names and flags anew, from the code.

    python -m tests.docs.record

This records what was added to an `__all__` or to a command. To make a member of a class public,
first add its path to public_names.txt. It refuses a change that would break a user's script;
to make one on purpose, first delete its line from the list.
"""

import sys

from tests.conftest import ROOT
from tests.docs import promises, public, reference

#: Each generated file, and what makes its text.
FILES = {
    public.NAMES: promises.names_text,
    promises.FLAGS: promises.flags_text,
    ROOT / "docs" / "api.md": reference.page,
}


def main():
    broken = promises.broken_names(public.recorded_names())
    broken += promises.broken_flags(promises.recorded_flags())
    if broken:
        sys.exit("\n".join(["Nothing was written, since this would break users:", *broken]))
    for path, make in FILES.items():
        path.write_text(make(), encoding="utf-8")


if __name__ == "__main__":
    main()
