"""Refusing sizes that cannot fit in memory, by the key that sets them."""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trl_explore.recipes.configs.shared.run import RunConfig
from trl_explore.recipes.configs.shared.settings import walk
from trl_explore.runs import SettingError
from trl_explore.runs.resources import as_bytes, total_memory

_ROWS = re.compile(r".*(batch_size|num_envs|candidates)")
_STEPS = re.compile(r".*(length|unroll|burn_in|n_step|horizon|steps_per_turn)")
_WIDTHS = re.compile(r"(?!env\.).*(sizes?|belief|units|depth|bins|clusters)")
# Widths that a square matrix of weights has on both sides.
_SQUARE = re.compile(r"network\.hidden_size|.*(belief|units|field_size|context_size|latent_size)")
_BYTES_A_WEIGHT = 16  # With its gradient and Adam's two moments.
_BYTES_A_GYM_ENV, _BYTES_A_PROCESS = 10_000, 10_000_000


def _sizes(config: RunConfig) -> dict[str, int]:
    unused, sizes = config.unused_keys(), {}
    for key, holder, field in walk(config):
        value = getattr(holder, field.name)
        largest = (
            max(value, default=0) if isinstance(value, list) and key.endswith("sizes") else value
        )
        is_size = any(pattern.fullmatch(key) for pattern in (_ROWS, _STEPS, _WIDTHS))
        if is_size and isinstance(largest, int) and key not in unused:
            sizes[key] = largest
    return sizes


def _least_bytes(config: RunConfig) -> Iterator[tuple[int, list[str]]]:
    """Yield lower bounds on the memory that a run needs, each with the keys behind it."""
    sizes = _sizes(config)
    rows = [key for key in sizes if _ROWS.fullmatch(key)]
    widths = [key for key in sizes if _WIDTHS.fullmatch(key) and key not in rows]
    for key in widths:
        other_side = sizes[key] if _SQUARE.fullmatch(key) else 4
        yield _BYTES_A_WEIGHT * sizes[key] * other_side, [key]
    for key, holder, field in walk(config):
        if key in widths and isinstance(layers := getattr(holder, field.name), list):
            yield _BYTES_A_WEIGHT * sum(x * y for x, y in itertools.pairwise(layers)), [key]
    for key in rows:
        # A row has a value for each unit of a layer, and in an update a gradient for it too.
        section = key.partition(".")[0]
        alike = [x for x in widths if x.startswith(f"{section}.")]
        alike = alike or [x for x in widths if x.startswith(("network.", "model.", "encoder."))]
        yield 8 * sizes[key] * max([32, *map(sizes.__getitem__, alike)]), [key, *alike]
    envs, steps = sizes["env.num_envs"], sizes["actor.steps_per_turn"]
    yield 64 * envs * steps, ["env.num_envs", "actor.steps_per_turn"]
    if config.env.name in ("gym", "torchrl", "atari", "mujoco", "crafter", "minigrid", "dmc"):
        is_process = getattr(config.env, "asynchronous", False)
        yield envs * (_BYTES_A_PROCESS if is_process else _BYTES_A_GYM_ENV), ["env.num_envs"]


def check_sizes(config: RunConfig, device: torch.device) -> None:
    """Refuse at once what would fill the memory slowly, until the system kills the run."""
    sizes, has = _sizes(config), total_memory(device)
    needed, keys = max(_least_bytes(config))
    is_here = getattr(getattr(config, "collector", None), "address", None) is None
    if needed > has and is_here:
        key = max(keys, key=sizes.__getitem__)
        raise SettingError(
            f"{key}={sizes[key]} needs at least {as_bytes(needed)}, but this machine has "
            f"{as_bytes(has)}: lower it."
        )


@contextmanager
def naming_large_keys(config: Any) -> Iterator[None]:
    """Report a failure to allocate memory with the largest sizes in the config."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_about_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not is_about_memory and "allocate memory" not in str(error):
            raise
        largest = sorted(_sizes(config).items(), key=lambda item: -item[1])[:3]
        keys = ", ".join(f"{key}={value}" for key, value in largest)
        raise SettingError(
            f"The run does not fit in memory. Its largest sizes are {keys}."
        ) from error
