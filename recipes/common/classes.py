"""``module:Class``: finding a class that a config names, and reporting its mistakes."""

import importlib
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from trl_explore.runs import SettingError
from trl_explore.runs.files import SWEEP_RECORD

CLASS_NAME = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*:[^\W\d]\w*"

Base = TypeVar("Base")


def is_class_name(text: object) -> bool:
    return isinstance(text, str) and re.fullmatch(CLASS_NAME, text) is not None


def allow_imports_from_here() -> None:
    """Let modules be found in the working directory. It goes last, so that it shadows nothing."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def import_named(module: str) -> ModuleType:
    """Import a module that a config names. A file here wins over an installed one."""
    if "__main__" in module.split(".")[1:]:
        raise SettingError(f"{module} is a program, and importing it would run it.")
    allow_imports_from_here()
    sys.path.insert(0, here := os.getcwd())
    try:
        return importlib.import_module(module)
    finally:
        sys.path.remove(here)


class _RunFolders:
    """A finder of modules that finds none, and stops the import of any in ``folders``."""

    def __init__(self) -> None:
        self.folders: set[Path] = set()

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            refuse_code_of_runs(Path(spec.origin).resolve())


_RUN_FOLDERS = _RunFolders()


def refuse_code_of_runs(file: Path) -> None:
    if folders := _RUN_FOLDERS.folders.intersection(file.parents):
        raise SettingError(
            f"{file} is inside {folders.pop()}, and no code in a run's folder is run. If you "
            "trust that file, move it out of the folder, to where you type the command."
        )


def forbid_imports_from(folder: Path) -> None:
    """Call it before using a run's config, which could name a module that came with the run.

    The folder of a sweep that holds the run is forbidden too.
    """
    if _RUN_FOLDERS not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _RUN_FOLDERS)
    sweeps = [x for x in folder.resolve().parents if (x / SWEEP_RECORD).is_file()]
    _RUN_FOLDERS.folders.update([folder.resolve(), *sweeps])


def find_module(name: str) -> Path | None:
    """Return the source of a user's own module. An installed package has a version instead."""
    file = Path(*name.split("."))
    paths = [Path(x, y) for x in (".", *sys.path) for y in (f"{file}.py", file / "__init__.py")]
    path = next((x.resolve() for x in paths if x.is_file()), None)
    installed = [sysconfig.get_path(x) for x in ("stdlib", "purelib", "platlib")]
    is_installed = path is None or any(path.is_relative_to(Path(x).resolve()) for x in installed)
    return None if is_installed or name.startswith("trl_explore.") else path


def imported_own_code() -> list[str]:
    """Return the imported modules and packages that lie here, or beside the running script."""
    folders = {Path.cwd(), Path(getattr(sys.modules["__main__"], "__file__", "_")).resolve().parent}
    names = {x.partition(".")[0] for x in sys.modules} - {"__main__", "trl_explore"}
    paths = []
    for name in sorted(names):
        spec = getattr(sys.modules.get(name), "__spec__", None)
        places = spec and (spec.submodule_search_locations or [spec.origin] * spec.has_location)
        paths += [x for x in places or () if Path(x).resolve().parent in folders]
    return paths


def find_class(key: str, name: str, base: type[Base]) -> type[Base]:
    """Import a subclass of ``base``. Nothing else is returned, so nothing else is ever called."""
    path, _, attribute = name.partition(":")
    if not is_class_name(name):
        raise SettingError(
            f"{key}={name} is not a class's name: write module:Class, as in my_file:MyClass for a "
            "class in my_file.py."
        )
    with in_one_line(f"{key}={name} cannot be imported"):
        try:
            module = import_named(path)
        except ModuleNotFoundError as error:
            if not f"{path}.".startswith(f"{error.name}."):
                raise
            raise SettingError(
                f"{key}={name}: there is no module {path} in {os.getcwd()} or among the installed "
                "packages. Name it as `import` would, without .py."
            ) from error
    kind = getattr(module, attribute, None)
    if isinstance(kind, type) and issubclass(kind, base):
        return kind
    fits = [
        x
        for x, y in vars(module).items()
        if isinstance(y, type) and issubclass(y, base) and y.__module__.startswith(path)
    ]
    fault = (
        f"{getattr(module, '__file__', path)} has no {attribute}"
        if kind is None
        else f"it must subclass {base.__name__}"
    )
    hint = f" Did you mean {path}:{fits[0]}?" if 0 < len(fits) < 4 and kind is None else ""
    raise SettingError(f"{key}={name}: {fault}.{hint}")


@contextmanager
def in_one_line(subject: str, arguments: list[str] | None = None) -> Iterator[None]:
    """Report any failure of a named class's code. ``arguments`` are those that it takes."""
    try:
        yield
    except SettingError:
        raise
    except Exception as error:
        text = str(error.args[0] if isinstance(error, KeyError) and error.args else error)
        line = " ".join(text.split()).rstrip(".")
        if arguments is not None and (
            wrong := re.search(r"unexpected keyword argument ('\w+')", line)
        ):
            takes = ", ".join(arguments) or "none"
            raise SettingError(
                f"{subject} has no argument {wrong[1]}: it takes {takes}."
            ) from error
        frames = traceback.walk_tb(error.__traceback__)
        own = [
            (x, number)
            for x, number in frames
            if not _is_a_library(x.f_globals.get("__name__", ""))
        ]
        if own:
            place = f"{own[-1][0].f_code.co_filename}, line {own[-1][1]}"
            line = f"{type(error).__name__}: {line} ({place})"
        raise SettingError(f"{subject}: {line}.") from error


def _is_a_library(module: str) -> bool:
    libraries = {"tensordict", "torch", "torchrl", "trl_explore", *sys.stdlib_module_names}
    return module.partition(".")[0] in libraries
