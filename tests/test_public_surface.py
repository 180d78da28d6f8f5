"""A program written against a release keeps working: no name, argument or key may go.

After adding some, record them with `python -m tests.test_public_surface`.
"""

import importlib
import inspect
from pathlib import Path

from tests.test_package import LAYERS
from trl_explore.recipes.cli.catalog import RECIPES, recipe_module
from trl_explore.recipes.cli.launch import load_config
from trl_explore.recipes.configs.shared.settings import walk

RECORD = Path(__file__).with_name("public_surface.txt")


def arguments(function):
    found = inspect.signature(function).parameters.values()
    named = (x for x in found if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD))
    return [x.name for x in named if x.name != "self"]


def constructor_arguments(kind):
    """With those that it passes on to our base classes as `**options`."""
    names = []
    for base in (x for x in kind.__mro__ if "__init__" in vars(x) and "trl_" in x.__module__):
        names += arguments(base.__init__)
        if not inspect.getfullargspec(base.__init__).varkw:
            break
    return list(dict.fromkeys(names))


def callables_of(name, thing):
    if inspect.isfunction(thing):
        yield name, thing
    for member in dir(thing) if inspect.isclass(thing) else ():
        value = getattr(thing, member, None)
        is_ours = inspect.isroutine(value) and "trl_explore" in str(inspect.getmodule(value))
        if is_ours and (member == "__init__" or not member.startswith("_")):
            yield f"{name}.{member}", value


def surface():
    """Return each public thing, with the words that a user may type inside it."""
    found = {}
    for package in (*LAYERS, "runs.report", "recipes"):
        module = importlib.import_module(f"trl_explore.{package}")
        found[package] = module.__all__
        for name in module.__all__:
            for path, function in callables_of(f"{package}.{name}", getattr(module, name)):
                found[path] = arguments(function)
            if (path := f"{package}.{name}.__init__") in found:
                found[path] = constructor_arguments(getattr(module, name))
    for recipe in RECIPES:
        groups = recipe_module(recipe).Config.GROUPS
        found[recipe] = [key for key, _, _ in walk(load_config(recipe, []))]
        for group, choices in groups.items():
            found[f"{recipe}.{group}"] = list(choices)
        for env, config in groups["env"].items():
            found[f"{recipe}.env={env}"] = list(vars(config))
    return found


def test_all_that_was_released_is_still_there():
    now = surface()
    recorded = [line.split() for line in RECORD.read_text().splitlines()]
    assert recorded
    assert [name for name, *_ in recorded if name not in now] == []
    assert [(name, x) for name, *words in recorded for x in words if x not in now[name]] == []


if __name__ == "__main__":
    RECORD.write_text("".join(" ".join([x, *words]) + "\n" for x, words in surface().items()))
