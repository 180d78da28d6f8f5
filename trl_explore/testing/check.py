"""Running the contract's checks on a bonus, and reporting what fails."""

from collections.abc import Callable
from typing import Any

import torch
from torchrl.envs import EnvBase

from trl_explore.runs.states import randomness_set_aside
from trl_explore.testing.contract import CHECKS
from trl_explore.testing.trial import NoiseEnv, Trial
from trl_explore.transforms import IntrinsicReward


def check_bonus(
    kind: type[IntrinsicReward],
    make_env: Callable[[], EnvBase] = NoiseEnv,
    /,
    **kwargs: Any,
) -> None:
    """Check that a bonus keeps the promises that training code relies on.

    It raises ``AssertionError`` with each promise that is broken. What only limits the bonus, such
    as code that cannot be compiled, gives a warning. It takes a few seconds, and needs no test
    framework.

    Args:
        kind: the class, which is built with ``kind.from_env(env, **kwargs)``.
        make_env: returns a new env that suits the bonus. The default has vectors of four floats and
            three discrete actions. Episodes are cut short, so that many of them end.

    Example:
        >>> from trl_explore.transforms import BonusStep
        >>> class Distance(IntrinsicReward):
        ...     def encode(self, observation, action, next_observation):
        ...         return {"distance": (next_observation - observation).norm(dim=-1)}
        ...     def step(self, inputs, state):
        ...         return BonusStep(inputs["distance"], {}, state)
        >>> check_bonus(Distance)
    """
    if not (isinstance(kind, type) and issubclass(kind, IntrinsicReward)):
        raise TypeError(f"check_bonus takes a subclass of IntrinsicReward, but got {kind!r}.")
    if isinstance(make_env, EnvBase):
        raise TypeError("check_bonus needs several envs: pass a function that makes one.")
    failures: list[tuple[str, Exception]] = []
    with randomness_set_aside():
        for check in CHECKS:
            torch.manual_seed(0)
            try:
                check(Trial(kind, make_env, kwargs))
            except Exception as error:
                failures.append((" ".join(str(check.__doc__).split()), error))
                if check is CHECKS[0]:  # The others would fail in the same way.
                    break
    if failures:
        lines = [f"- {promise}\n  {_first_lines(error)}" for promise, error in failures]
        raise AssertionError(
            "\n".join([f"{kind.__name__} breaks these promises:", *lines])
        ) from failures[0][1]


def _first_lines(error: Exception) -> str:
    text = " ".join(str(error).split())[:400]
    return text if isinstance(error, AssertionError) else f"{type(error).__name__}: {text}"
