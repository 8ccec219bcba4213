"""One module for each family of ops, found by being here. `tests.ops.case` gives the format."""

import importlib
import pkgutil

_MODULES = [
    importlib.import_module(f"{__name__}.{module.name}")
    for module in pkgutil.iter_modules(__path__)
]

CASES = [case for module in _MODULES for case in getattr(module, "CASES", ())]
REFUSALS = [refusal for module in _MODULES for refusal in getattr(module, "REFUSALS", ())]
DRAWN = {name: cases for module in _MODULES for name, cases in getattr(module, "DRAWN", {}).items()}
