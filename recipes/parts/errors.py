"""Reporting a part's refusal under the key that caused it."""

from collections.abc import Iterator
from contextlib import contextmanager

from gymnasium.error import Error as GymnasiumError

from trl_explore.envs import EnvError
from trl_explore.runs import RunError, SettingError


@contextmanager
def as_setting_error(key: str) -> Iterator[None]:
    """Report a part's refusal as a mistake in ``key``."""
    try:
        yield
    except (RunError, EnvError, ValueError, KeyError, GymnasiumError, ImportError) as error:
        reason = str(error.args[0] if isinstance(error, KeyError) else error).strip()
        raise SettingError(f"{key}: {reason.removeprefix(f'{key}: ')}") from error
