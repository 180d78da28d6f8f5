"""From the command line to a checked config, and from a mistake to one message."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from trl_explore.envs import EnvError
from trl_explore.recipes.cli import search, sweeps
from trl_explore.recipes.cli.arguments import bonuses_named, parsed, split_arguments, tidy
from trl_explore.recipes.cli.catalog import RECIPES, recipe_module
from trl_explore.recipes.cli.help import describe
from trl_explore.recipes.cli.mistakes import explained
from trl_explore.recipes.cli.resume import Resumed
from trl_explore.recipes.cli.sweep_folder import SweepRecord, sweep_to_finish
from trl_explore.recipes.cli.tuning import register_env_bonus
from trl_explore.recipes.cli.typed_config import from_values, register
from trl_explore.recipes.cli.user_files import reading_user_files
from trl_explore.recipes.configs.shared.bonus import bonus_class
from trl_explore.recipes.configs.shared.run import RunConfig
from trl_explore.recipes.configs.shared.sizes import naming_large_keys
from trl_explore.runs import RunError, SettingError, say
from trl_explore.runs.files import writing
from trl_explore.transforms.bonuses.inspection import arguments_of

_CONFIGS = "trl_explore.recipes.configs"


def launch(name: str, train: Callable[[Any], object], argv: Sequence[str] | None = None) -> None:
    """Run ``train`` on each config that the command line gives."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    schema = recipe_module(name).Config
    register(name, schema)
    with without_traceback(), explained(schema):
        options = split_arguments(name, arguments)[0]
        is_resumed = any(x.startswith("resume=") for x in options.overrides)
        typed = tidy(options.overrides, schema) if is_resumed else []
        finishing, record = sweep_to_finish(name, schema, typed) or (None, None)
        if is_resumed and options.multirun and finishing is None:
            raise SettingError("resume= takes one run, or a sweep's folder: leave out --multirun.")
        if finishing is not None and options.help:
            finishing, record, arguments = None, None, ["--help"]
    _launch(train, record or SweepRecord(name, arguments, os.getcwd()), finishing)


def _launch(train: Callable[[Any], object], record: SweepRecord, finishing: Path | None) -> None:
    name, schema = record.recipe, recipe_module(record.recipe).Config
    options, flags = split_arguments(name, record.arguments)
    with without_traceback(), explained(schema), reading_user_files(name, schema, options) as files:
        overrides = tidy(options.overrides, schema, is_sweep=options.multirun, folder=finishing)
        changed = parsed(record.changes)
        overrides = [x for x in overrides if not parsed([x]).keys() & changed] + record.changes
        resumed = Resumed(name, schema, overrides)
        register_env_bonus(lambda: [*parsed(overrides), *files.keys])
        if finishing is not None:
            with writing(finishing):
                (finishing / sweeps.STOPPED).unlink(missing_ok=True)

        def make_config(composed: DictConfig) -> RunConfig:
            files.check_were_used()
            typed = [*parsed(overrides), *files.keys]
            return _checked(
                schema, composed, resumed, typed, bonuses_named(overrides), files.all_keys
            )

        def guarded(config: RunConfig) -> object:
            with naming_large_keys(config):
                return train(config)

        @hydra.main(config_path=f"pkg://{_CONFIGS}", config_name=name, version_base="1.3")
        def main(composed: DictConfig) -> float | None:
            if options.help:
                print(describe(name, RECIPES[name], make_config(composed)))
            elif HydraConfig.get().mode == RunMode.MULTIRUN:
                job = sweeps.Job(record, finishing, overrides)
                own = "out" in parsed(overrides) or OmegaConf.is_interpolation(composed, "out")
                return job.run(
                    guarded, lambda: job.place(make_config(composed), has_own_folder=own)
                )
            else:
                with without_traceback():
                    guarded(make_config(composed))
            return None

        search.maximize_by_default()
        sys.argv[1:] = [*resumed.overrides, *overrides, *flags]
        OmegaConf.register_new_resolver("runs_at_once", sweeps.runs_at_once, replace=True)
        with (
            env_override({"HYDRA_FULL_ERROR": "1"}),  # Hydra raises, and prints nothing itself.
            sweeps.stopping_together() if options.multirun else nullcontext(),
        ):
            main()


def load_config(name: str, overrides: Sequence[str] = ()) -> Any:
    """Return a recipe's checked config, as ``key=value`` overrides would make it."""
    schema = recipe_module(name).Config
    register(name, schema)
    with explained(schema), hydra.initialize_config_module(_CONFIGS, version_base="1.3"):
        overrides = tidy(overrides, schema)
        resumed = Resumed(name, schema, overrides)
        register_env_bonus(lambda: parsed(overrides))
        composed = hydra.compose(name, [*resumed.overrides, *overrides])
        return _checked(schema, composed, resumed, list(parsed(overrides)))


def _checked(
    schema: type[RunConfig],
    composed: DictConfig,
    resumed: Resumed,
    typed: list[str],
    swept_bonuses: Sequence[str] = (),
    in_files: Sequence[str] = (),
) -> RunConfig:
    with explained(schema):
        values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    config = from_values(schema, values)
    resumed.check(config)
    if resumed.saved is None:
        config.fill_in({".".join(key.split(".")[:2]) for key in (*typed, *in_files)})
    bonus = getattr(config, "bonus", None)
    if (
        bonus is not None
        and bonus.name == "none"
        and len(set(swept_bonuses) - set(bonus.plus or ())) > 1
    ):
        bonus.plus = None  # A sweep's control has no bonus at all.
    config.check_together()
    unused = config.unused_keys() | _drop_others_arguments(config, swept_bonuses)
    for key, reason in unused.items():
        if any(f"{x}.".startswith(f"{key}.") or key.startswith(f"{x}.") for x in typed if "." in x):
            say(f"Warning: {key} has no effect, since {reason}.")
    return config


def _drop_others_arguments(config: RunConfig, swept: Sequence[str]) -> dict[str, str]:
    """In a sweep over bonuses, ``bonus.kwargs`` may hold arguments that only some of them take."""
    bonus, dropped = getattr(config, "bonus", None), dict[str, str]()
    if bonus is None or not bonus.kinds:
        return dropped
    for key in list(bonus.kwargs or ()):
        takers = [x for x in swept if x != "none" and key in arguments_of(bonus_class(x))]
        if takers and not any(key in arguments_of(kind) for kind in bonus.kinds.values()):
            del bonus.kwargs[key]
            dropped[f"bonus.kwargs.{key}"] = f"it is for bonus={takers[0]}"
    return dropped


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
