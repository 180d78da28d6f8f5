"""``module:Class``: finding a class that a config names, and reporting its mistakes."""

import importlib
import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from trl_explore.runs import SettingError

CLASS_NAME = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*:[^\W\d]\w*"

Base = TypeVar("Base")


def is_class_name(text: object) -> bool:
    return isinstance(text, str) and re.fullmatch(CLASS_NAME, text) is not None


def allow_imports_from_here() -> None:
    """Let modules be found in the working directory. It goes last, so that it shadows nothing."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


@contextmanager
def preferring_files_here() -> Iterator[None]:
    """While a module that the user names is imported, a file here wins over an installed one."""
    allow_imports_from_here()
    sys.path.insert(0, here := os.getcwd())
    try:
        yield
    finally:
        sys.path.remove(here)


def find_class(key: str, name: str, base: type[Base]) -> type[Base]:
    """Import a subclass of ``base``. Nothing else is returned, so nothing else is ever called."""
    path, _, attribute = name.partition(":")
    if not is_class_name(name) or path.endswith(".__main__"):
        raise SettingError(
            f"{key}={name} is not a class's name: write module:Class, as in my_file:MyClass for a "
            "class in my_file.py."
        )
    with in_one_line(f"{key}={name} cannot be imported"), preferring_files_here():
        try:
            module = importlib.import_module(path)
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
