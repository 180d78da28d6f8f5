"""Module paths of earlier releases, which people's pickles and copied recipes still hold."""

import importlib
import importlib.abc
import importlib.util
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each released module, and the modules that have its names now.
MOVED = {
    "trl_explore.runs.compiling": [
        "trl_explore.runs.compile.inductor",
        "trl_explore.runs.compile.accelerator",
    ],
}


class MovedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return importlib.util.spec_from_loader(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        for path in MOVED[module.__name__]:
            names = vars(importlib.import_module(path))
            vars(module).update({name: x for name, x in names.items() if not name.startswith("__")})
