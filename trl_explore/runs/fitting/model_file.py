"""A fitted world model as one file."""

import json
from pathlib import Path
from typing import Any

import torch
from torchrl.data import Bounded, Categorical, OneHot

from trl_explore.modules import TimedModel
from trl_explore.runs.errors import RunError
from trl_explore.runs.files import as_path, read_tensors, replacing

_FORMAT = 1
_SPECS = {"BoundedContinuous": Bounded, "Categorical": Categorical, "OneHot": OneHot}


def save_model(model: TimedModel, path: str | Path) -> None:
    """Write a model's class name, options, weights, labels, units and bounds to one file.

    A timer that was passed as an object keeps its weights, and :func:`load_model` needs it again.
    """
    spec: Any = model.action_spec
    if type(spec).__name__ not in _SPECS:
        raise ValueError(f"The action spec must be one of {', '.join(_SPECS)}, but it is {spec}.")
    bounds = (
        (spec.space.low.cpu(), spec.space.high.cpu()) if isinstance(spec, Bounded) else (spec.n,)
    )
    options = {key: x for key, x in model.options.items() if not isinstance(x, torch.nn.Module)}
    saved = {
        "format_version": _FORMAT,
        "class": type(model).__name__,
        "observation_size": int(model.observation_size),
        "action_spec": (type(spec).__name__, *bounds, spec.shape),
        "options": json.dumps(options, default=lambda number: number.tolist()),
        "objects": [key for key in model.options if key not in options],
        "labels": model.labels,
        "rescales_actions": model.actions.rescale,
        "weights": {name: x.cpu() for name, x in model.state_dict().items()},
    }
    with replacing(as_path(path)) as file:
        torch.save(saved, file)


def load_model(path: str | Path, **options: Any) -> TimedModel:
    """Return the model that :func:`save_model` wrote, on the CPU. Nothing in the file is run.

    Args:
        path: the file. If its class is your own, import that class first.
        **options: replace the saved ones, such as ``solver``.
    """
    saved = read_tensors(as_path(path))
    if not isinstance(saved, dict) or "class" not in saved or saved["format_version"] != _FORMAT:
        raise RunError(f"{path} is not a file that this release's save_model wrote.")
    if (kind := _subclasses(TimedModel).get(saved["class"])) is None:
        raise RunError(f"{path} holds a {saved['class']}: import that class before loading it.")
    if absent := [key for key in saved["objects"] if key not in options]:
        raise RunError(f"{path} was built with its own {absent[0]}: pass {absent[0]}= again.")
    name, *arguments = saved["action_spec"]
    options = json.loads(saved["options"]) | options
    model = kind(saved["observation_size"], _SPECS[name](*arguments), **options)
    model.labels, model.actions.rescale = saved["labels"], saved["rescales_actions"]
    model.load_state_dict(saved["weights"])
    return model


def _subclasses(kind: type[TimedModel]) -> dict[str, type[TimedModel]]:
    found = {kind.__name__: kind}
    for child in kind.__subclasses__():
        found |= _subclasses(child)
    return found
