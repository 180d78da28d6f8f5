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

from trl_explore.recipes import sweeps
from trl_explore.recipes.catalog import RECIPES, recipe_module
from trl_explore.recipes.configs.arguments import parsed, split_arguments, tidy
from trl_explore.recipes.configs.mistakes import explained
from trl_explore.recipes.configs.resume import Resumed
from trl_explore.recipes.configs.schema import describe, from_values, register
from trl_explore.recipes.configs.user_files import reading_user_files
from trl_explore.runs import RunError, SettingError, say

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

        def make_config(composed: DictConfig) -> Any:
            files.check_were_used()
            return _checked(schema, composed, resumed)

        def make_job_config(composed: DictConfig) -> Any:
            config, job = make_config(composed), HydraConfig.get()
            if config.out is None:
                config.out = os.path.relpath(job.runtime.output_dir)
            elif "out" not in parsed(overrides) and not OmegaConf.is_interpolation(composed, "out"):
                config.out = os.path.join(config.out, str(job.job.num))
            return config

        @hydra.main(config_path=f"pkg://{_CONFIGS}", config_name=name, version_base="1.3")
        def main(composed: DictConfig) -> None:
            if options.help:
                print(describe(name, RECIPES[name], make_config(composed)))
            elif HydraConfig.get().mode == RunMode.MULTIRUN:
                sweeps.run_job(train, lambda: make_job_config(composed))
            else:
                with without_traceback():
                    train(make_config(composed))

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
        return _checked(schema, hydra.compose(name, [*resumed.overrides, *overrides]), resumed)


def _checked(schema: type, composed: DictConfig, resumed: Resumed) -> Any:
    with explained(schema):
        values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    config = from_values(schema, values)
    resumed.check(config)
    config.check_together()
    return config


@contextmanager
def without_traceback() -> Iterator[None]:
    """End the process with a :class:`RunError`'s message."""
    try:
        yield
    except RunError as error:
        say(str(error))
        sys.exit(error.exit_status)
    except sweeps.JobFailed:
        sys.exit(1)
    except KeyboardInterrupt:
        say("Interrupted.")
        sys.exit(130)
