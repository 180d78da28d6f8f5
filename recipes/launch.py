"""From the command line to a checked config, and from a mistake to one message."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from trl_explore.recipes.catalog import RECIPES, recipe_module
from trl_explore.recipes.configs.arguments import parsed, split_arguments, tidy
from trl_explore.recipes.configs.mistakes import explained
from trl_explore.recipes.configs.resume import Resumed
from trl_explore.recipes.configs.schema import describe, from_values, register
from trl_explore.recipes.configs.user_files import reading_user_files

from trl_explore.runs import Interrupted, RunError, SettingError, say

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

        @hydra.main(config_path=f"pkg://{_CONFIGS}", config_name=name, version_base="1.3")
        def main(composed: DictConfig) -> None:
            is_sweep = HydraConfig.get().mode == RunMode.MULTIRUN
            with without_traceback(go_on=is_sweep):
                files.check_were_used()
                config = _checked(schema, composed, resumed)
                if options.help:
                    return print(describe(name, RECIPES[name], config))
                if is_sweep and config.out is None:
                    config.out = os.path.relpath(HydraConfig.get().runtime.output_dir)
                elif (
                    is_sweep
                    and "out" not in parsed(overrides)
                    and not OmegaConf.is_interpolation(composed, "out")
                ):
                    config.out = os.path.join(config.out, str(HydraConfig.get().job.num))
                train(config)

        sys.argv[1:] = [*resumed.overrides, *overrides, *flags]
        with env_override({"HYDRA_FULL_ERROR": "1"}):  # Hydra raises, and prints nothing itself.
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


class _JobFailed(Exception):
    """One run of a sweep has given its message. Hydra raises this once the others have run."""


@contextmanager
def without_traceback(*, go_on: bool = False) -> Iterator[None]:
    """End the process with a :class:`RunError`'s message, or with ``go_on`` only this job."""
    try:
        yield
    except RunError as error:
        say(str(error))
        if go_on and not isinstance(error, Interrupted):
            raise _JobFailed from None
        sys.exit(error.exit_status)
    except _JobFailed:
        sys.exit(1)
    except KeyboardInterrupt:
        say("Interrupted.")
        sys.exit(130)
