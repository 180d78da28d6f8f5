"""The command line as people type it, put as Hydra's grammar needs it."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from hydra._internal.utils import get_args_parser
from hydra.core.override_parser.types import Quote, QuotedString

from trl_explore.runs.folder import check_is_unused

_PATH_KEY = re.compile(r"\+*(out|resume|init_from|.*[._]dir)")
_SCIENTIFIC = re.compile(r"\d[\d_]*(\.\d*)?[eE]\+?\d\d?")


def split_arguments(recipe: str, argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Parse Hydra's options, which may stand among the overrides. Return them, and their words."""
    parser = get_args_parser()
    parser.prog, parser.usage = recipe, "%(prog)s [key=value ...]; see --help"
    options = parser.parse_intermixed_args(list(argv))
    return options, [word for word in argv if word not in (*options.overrides, "-h", "--help")]


def tidy(overrides: Sequence[str], *, is_sweep: bool) -> list[str]:
    """Quote paths, so that they may hold any character, and let ``1e3`` be a whole number.

    In a sweep, a plain ``out=`` names the folder that holds its runs.
    """
    tidied = []
    for override in overrides:
        key, equals, value = override.partition("=")
        choices = value.split(",") if is_sweep else [value]
        if is_sweep and key == "out" and len(choices) == 1 and "${" not in value:
            check_is_unused(Path(value.strip("'\"")).expanduser())
            key, choices = "hydra.sweep.dir", [str(Path(value).expanduser())]
        if _PATH_KEY.fullmatch(key):
            is_plain = value not in ("", "null") and value[0] not in "'\""
            choices = [quoted(choice) for choice in choices] if is_plain else [value]
        else:
            choices = [_whole_if_it_is(choice) for choice in choices]
        tidied.append(key + equals + ",".join(choices))
    return tidied


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _whole_if_it_is(text: str) -> str:
    is_whole = _SCIENTIFIC.fullmatch(text) and float(text).is_integer() and float(text) < 2**53
    return str(int(float(text))) if is_whole else text
