"""What lets a model read logged steps alike, whichever table they came from."""

from typing import Any

import torch
from tensordict import TensorDictBase

LABELS_KEY = "labels"
"""A tuple, and not a tensor: the label that each action's number stands for."""

KNOWN_KEY = "known"
"""False for an entry of the observation until its episode has measured it once."""


def labels_of(steps: TensorDictBase) -> tuple[Any, ...]:
    return steps.get_non_tensor(LABELS_KEY) if LABELS_KEY in steps.keys() else ()  # noqa: SIM118


def renumbered(steps: TensorDictBase, labels: tuple[Any, ...]) -> TensorDictBase:
    """Number each action by its place in ``labels``. Without labels, a number stays as it is."""
    if not (own := labels_of(steps)):
        return steps
    steps = steps.exclude(LABELS_KEY)
    if not labels:
        return steps
    action = steps["action"]
    places = torch.tensor([labels.index(x) if x in labels else -1 for x in own]).to(action)[action]
    is_unknown = (places < 0) & steps.get(("collector", "mask"), True)
    if is_unknown.any():
        raise ValueError(
            f"The action {own[action[is_unknown][0]]!r} is none of the model's, which are "
            f"{list(labels)}. Correct the table, or fit a model to both tables joined with +."
        )
    return steps.set("action", places.clamp(min=0))
