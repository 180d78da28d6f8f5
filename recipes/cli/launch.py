"""From the command line to a checked config, and from a mistake to one message."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from trl_explore.envs import EnvError
from trl_explore.recipes.cli import sweeps
from trl_explore.recipes.cli.arguments import bonuses_named, parsed, split_arguments, tidy
from trl_explore.recipes.cli.catalog import RECIPES, recipe_module
from trl_explore.recipes.cli.help import describe
from trl_explore.recipes.cli.mistakes import explained
from trl_explore.recipes.cli.resume import Resumed
from trl_explore.recipes.cli.typed_config import from_values, register
from trl_explore.recipes.cli.user_files import reading_user_files
from trl_explore.recipes.configs.shared.bonus import bonus_class
from trl_explore.recipes.configs.shared.run import RunConfig
from trl_explore.recipes.configs.shared.sizes import naming_large_keys
from trl_explore.runs import RunError, SettingError, say
from trl_explore.transforms.bonuses.options import arguments_of

_CONFIGS = "trl_explore.recipes.configs"


def launch(name: str, train: Callable[[Any], object], argv: Sequence[str] | None = None) -> None:
    """Run ``train`` on each config that the command line gives."""
    options, flags = split_arguments(name, sys.argv[1:] if argv is None else argv)
    schema = recipe_module(name).Config
    register(name, schema)

    with without_traceback(), explained(schema), reading_user_files(name, schema, options) as files:
        overrides = tidy(options.overrides, schema, is_sweep=options.multirun)
        if options.multirun and "resume" in parsed(overrides):
            raise SettingError(
                "resume= takes one run: leave out --multirun, and resume each in turn."
            )
        resumed = Resumed(name, schema, overrides)

        def make_config(composed: DictConfig) -> RunConfig:
            files.check_were_used()
            typed = [*parsed(overrides), *files.keys]
            return _checked(
                schema, composed, resumed, typed, bonuses_named(overrides), files.all_keys
            )

        def make_job_config(composed: DictConfig) -> RunConfig:
            config, job = make_config(composed), HydraConfig.get()
            if config.out is None:
                config.out = os.path.relpath(job.runtime.output_dir)
            elif "out" not in parsed(overrides) and not OmegaConf.is_interpolation(composed, "out"):
                config.out = os.path.join(config.out, str(job.job.num))
            return config

        def guarded(config: RunConfig) -> None:
            with naming_large_keys(config):
                train(config)

        @hydra.main(config_path=f"pkg://{_CONFIGS}", config_name=name, version_base="1.3")
        def main(composed: DictConfig) -> None:
            if options.help:
                print(describe(name, RECIPES[name], make_config(composed)))
            elif HydraConfig.get().mode == RunMode.MULTIRUN:
                sweeps.run_job(guarded, lambda: make_job_config(composed))
            else:
                with without_traceback():
                    guarded(make_config(composed))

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
