"""From the command line to a run or a sweep, and from a mistake to one message."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import hydra
import torch
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from trl_explore.envs import EnvError
from trl_explore.recipes.cli import sweeps
from trl_explore.recipes.cli.arguments import (
    bonuses_in_sweep,
    nested,
    parsed,
    split_arguments,
    tidy,
)
from trl_explore.recipes.cli.composing import compose
from trl_explore.recipes.cli.messages import describe, explained
from trl_explore.recipes.cli.scripts import Recipe, recipe_named
from trl_explore.recipes.cli.sweep_folder import SweepRecord, in_sweep_folder, sweep_to_finish
from trl_explore.recipes.cli.user_files import UserFiles
from trl_explore.recipes.common import RunConfig
from trl_explore.recipes.common.settings import LARGEST_SIZE, walk
from trl_explore.runs import RunError, SettingError, say
from trl_explore.runs.files import writing


def launch(recipe: Recipe, argv: Sequence[str]) -> None:
    """Train on each config that the command line gives."""
    with without_traceback(), explained(recipe.config):
        options, finishing = split_arguments(recipe.name, argv), None
        record = SweepRecord(recipe.name, list(argv), os.getcwd(), is_ours=recipe.is_ours)
        if any(x.startswith("resume=") for x in options.overrides) and not options.help:
            found = sweep_to_finish(recipe, tidy(options.overrides, recipe.config))
            if found is None and options.multirun:
                raise SettingError(
                    "resume= takes one run, or a sweep's folder: leave out --multirun."
                )
            finishing, record = found or (None, record)
        _run_hydra(recipe, record, finishing)


def _run_hydra(recipe: Recipe, record: SweepRecord, finishing: Path | None) -> None:
    options = split_arguments(recipe.name, record.arguments)
    overrides = tidy(options.overrides, recipe.config, is_sweep=options.multirun)
    changed = parsed(record.changes)
    overrides = [x for x in overrides if not parsed([x]).keys() & changed] + record.changes
    if options.help:  # Of a sweep, and of a sweep's folder, it shows the defaults.
        overrides = [x for x in overrides if not sweeps.is_of_a_sweep(x)]
    elif options.multirun:
        overrides = in_sweep_folder(overrides, finishing)
    if finishing is not None:
        with writing(finishing):
            (finishing / sweeps.STOPPED).unlink(missing_ok=True)

    # Hydra's config holds only what the user gives.
    files, defaults = UserFiles(recipe, options.config_dir), ["shared/quiet_hydra@_global_"]
    if options.config_name is not None:
        name = options.config_name.removesuffix(".yaml").removesuffix(".yml")
        if not files.offer(name):
            raise SettingError(
                f"There is no config {name!r}: give its folder with --config-dir, and its name "
                "within that folder."
            )
        defaults.append(f"{name}@_global_")
    for key in parsed(overrides):
        files.offer(key)
    files.check_were_used()
    swept = [*files.swept, *overrides]
    places = files.placeholders(parsed([x for x in swept if x[:1] not in "+~"]))
    ConfigStore.instance().store("_command", places | {"defaults": ["_self_", *defaults]})

    def make_config(composed: DictConfig) -> RunConfig:
        given: Any = OmegaConf.to_container(composed)
        return compose(recipe, given, bonuses_in_sweep(swept))

    def train(config: RunConfig) -> object:
        with _naming_large_keys(recipe, config):
            return recipe.train(config)

    @hydra.main("pkg://trl_explore.recipes.configs", "_command", version_base="1.3")
    def main(composed: DictConfig) -> float | None:
        if options.cfg == "job":
            whole = OmegaConf.create(asdict(make_config(composed)))
            print(OmegaConf.to_yaml(OmegaConf.select(whole, options.package or "")))
        elif options.help:
            print(describe(recipe, make_config(composed)))
        elif HydraConfig.get().mode == RunMode.MULTIRUN:
            job = sweeps.Job(recipe, record, finishing, swept)
            is_own = "out" in composed and OmegaConf.is_interpolation(composed, "out")
            is_own |= "out" in parsed(overrides)
            return job.run(train, lambda: job.place(make_config(composed), has_own_folder=is_own))
        else:
            with without_traceback():
                train(make_config(composed))
        return None

    sweeps.prepare_hydra()
    sys.argv[1:] = [*overrides, *options.flags]
    with (
        env_override({"HYDRA_FULL_ERROR": "1"}),  # Hydra raises, and prints nothing itself.
        sweeps.stopping_together() if options.multirun else nullcontext(),
    ):
        main()


def load_config(name: str, overrides: Sequence[str] = ()) -> Any:
    """Return the checked config of one of our recipes, as ``key=value`` overrides would make it."""
    recipe = recipe_named(name)
    with explained(recipe.config):
        return compose(recipe, nested(parsed(tidy(overrides, recipe.config))))


@contextmanager
def _naming_large_keys(recipe: Recipe, config: RunConfig) -> Iterator[None]:
    """Report a failure to allocate memory with the key that is furthest above its default."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_about_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not is_about_memory and "allocate memory" not in str(error):
            raise
        usual = {key: value for key, value, _ in walk(recipe.config())}
        growth = {
            f"{key}={value}": _largest(value) / _largest(usual.get(key))
            for key, value, rules in walk(config)
            if rules["high"] in (None, LARGEST_SIZE)  # Not a seed, or a number of frames.
        }
        key = max(growth, key=growth.__getitem__)
        raise SettingError(f"The run does not fit in memory with {key}: lower it.") from error


def _largest(value: Any) -> int:
    if isinstance(value, list):
        return max(map(_largest, value), default=1)
    return max(value, 1) if isinstance(value, int) else 1


@contextmanager
def without_traceback() -> Iterator[None]:
    """End the process with a :class:`RunError`'s message."""
    try:
        yield
    except (RunError, EnvError) as error:
        say(str(error))
        sys.exit(getattr(error, "exit_status", 1))
    except sweeps.JobFailed:
        sys.exit(1)
    except KeyboardInterrupt:
        say("Interrupted.")
        sys.exit(130)
