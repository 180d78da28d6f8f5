"""From the command line to a checked config."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import hydra
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from trl_explore.recipes.configs.settings import check

from trl_explore.runs import SettingError

_CONFIGS = "trl_explore.recipes.configs"


def launch(name: str, train: Callable[[Any], object]) -> None:
    """Run ``train`` on the config that the command line gives. A mistake ends in one sentence."""

    @hydra.main(config_path=f"pkg://{_CONFIGS}", config_name=name, version_base="1.3")
    def main(composed: DictConfig) -> None:
        try:
            train(_checked(composed))
        except SettingError as error:
            sys.exit(str(error))

    main()


def load_config(name: str, overrides: Sequence[str] = ()) -> Any:
    """Return a recipe's checked config, as ``key=value`` overrides would make it."""
    with hydra.initialize_config_module(_CONFIGS, version_base="1.3"):
        return _checked(hydra.compose(name, list(overrides)))


def _checked(composed: DictConfig) -> Any:
    try:
        config: Any = OmegaConf.to_object(composed)
    except OmegaConfBaseException as error:
        raise SettingError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    check(config)
    config.check_together()
    return config
