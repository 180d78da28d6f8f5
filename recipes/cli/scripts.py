"""A recipe's script: one of ours or a user's copy, and finding the one that made a run."""

import hashlib
import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from trl_explore.recipes.cli.catalog import RECIPES
from trl_explore.recipes.common import BaseAgent, RunConfig
from trl_explore.recipes.common.classes import find_module, in_one_line, refuse_code_of_runs
from trl_explore.runs import RunError, say

_OURS = Path(__file__).resolve().parents[1]
_NAMES_A_MODULE = re.compile(r"(?<![\w./-])([^\W\d][\w.]*):\w")


@dataclass(frozen=True)
class Recipe:
    """What a script defines, and where it is."""

    config: type[RunConfig]
    agent: type[BaseAgent]
    train: Callable[[Any], Any]
    path: Path

    @classmethod
    def of(cls, module: ModuleType) -> Self:
        path = Path(inspect.getfile(module)).resolve()
        if lacking := [x for x in ("Config", "Agent", "train") if not hasattr(module, x)]:
            raise RunError(f"{path} is no recipe: it does not define {lacking[0]}.")
        return cls(module.Config, module.Agent, module.train, path)

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def purpose(self) -> str:
        return RECIPES[self.name] if self.is_ours else f"the recipe in {self.path}"

    @property
    def is_ours(self) -> bool:
        return self.path.parent == _OURS and self.name in RECIPES

    def origin(self, config: RunConfig) -> dict[str, Any]:
        """Return what a run's ``config.yaml`` says of the code that made it."""
        values = str(asdict(config) | dict.fromkeys(["origin", "out", "resume", "init_from"]))
        named = {x: find_module(x) for x in sorted(set(_NAMES_A_MODULE.findall(values)))}
        files = {"script": self.path} | {x: file for x, file in named.items() if file}
        code = {name: _digest(file) for name, file in files.items()}
        script = None if self.is_ours else str(self.path)
        return {"recipe": self.name, "script": script, "code": code}

    def made(self, origin: Mapping[str, Any]) -> bool:
        """Whether a run is of this script, though perhaps of another version of it."""
        return (origin["recipe"], origin["script"] is None) == (self.name, self.is_ours)

    def say_what_changed(self, config: RunConfig, saved: Mapping[str, str]) -> None:
        """``saved`` is a run's ``code``, whose digests are joined by + if it had several."""
        for name, digest in self.origin(config)["code"].items():
            if not saved.get(name, digest).endswith(digest):
                shown = self.path if name == "script" else f"The module {name}"
                say(f"Warning: {shown} has changed since this run was trained.")


def _digest(file: Path) -> str:
    """Line endings do not count, since git may convert them."""
    return hashlib.sha256(b"\n".join(file.read_bytes().splitlines())).hexdigest()[:8]


def recipe_named(name: str) -> Recipe:
    if name not in RECIPES:
        raise RunError(f"There is no recipe {name!r}: this release has {', '.join(RECIPES)}.")
    return Recipe.of(importlib.import_module(f"trl_explore.recipes.{name}"))


def recipe_of_run(name: str, script: str | None) -> Recipe:
    """Import a run's script, from where it was or else from the working directory."""
    if script is None:
        return recipe_named(name)
    was = Path(script)
    places = [was] * was.is_absolute() + [Path(was.name)]
    path = next((x.resolve() for x in places if x.is_file()), None)
    if path is None:
        raise RunError(
            f"This run was made by {was}, which is not there now. Type the command in the folder "
            f"that holds {was.name}."
        )
    refuse_code_of_runs(path)
    if b"trl_explore.recipes" not in path.read_bytes() or path.suffix != ".py":
        raise RunError(f"{path} is no recipe, so it is not run.")
    if path == Path(getattr(sys.modules["__main__"], "__file__", "")).resolve():
        return Recipe.of(sys.modules["__main__"])
    spec: Any = importlib.util.spec_from_file_location(f"_recipe_{_digest(path)}", path)
    if getattr(sys.modules.get(spec.name), "__file__", None) != str(path):
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        sys.path.append(str(path.parent))  # As when it runs, it can import the files beside it.
        try:
            with in_one_line(f"{path} cannot be imported"):
                spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[spec.name]
            raise
    return Recipe.of(sys.modules[spec.name])
