"""With ``init_from``, giving the networks the shapes of the run that they are loaded from.

The tuned shapes differ between tasks and releases, and weights fit only their own.
"""

from collections.abc import Collection
from typing import Any

from trl_explore.runs.files import as_path
from trl_explore.runs.folder import is_run, read_config

_SHAPE_KEYS = {
    "network": ("input_size", "hidden_size", "head_size", "hidden_sizes", "layers"),
    "policy": ("hidden_sizes", "layer_norm"),
    "model": ("latent_size", "field_size", "encoder_size", "head_size"),
    "bonus": ("input_size", "hidden_size", "embedding_size"),
    "encoder": ("size", "layers"),
}
# The sections that shape a network. For any other, they are `network` and `policy`.
_SECTIONS = {"bonus": ("bonus", "encoder"), "encoder": ("encoder",), "model": ("model",)}


def take_shapes_of_source(config: Any, given: Collection[str]) -> None:
    """Set the keys that shape each network that is loaded whole, unless they are ``given``."""
    if config.init_from is None or not is_run(as_path(config.init_from)):
        return
    recipe, saved = read_config(as_path(config.init_from))
    if not type(config).__module__.endswith(f".{recipe}.schema"):
        return  # Another recipe's keys of the same names shape other networks.
    for section in _loaded_sections(config.init_networks):
        ours, theirs = getattr(config, section, None), saved.get(section, {})
        if ours is not None and getattr(ours, "name", None) == theirs.get("name"):
            for key in _SHAPE_KEYS[section]:
                if hasattr(ours, key) and f"{section}.{key}" not in given:
                    # A key that the source's release lacked was then at today's default.
                    setattr(ours, key, theirs[key] if key in theirs else getattr(type(ours)(), key))


def _loaded_sections(names: Any) -> set[str]:
    if names is None:
        return set(_SHAPE_KEYS)
    whole = [x for x in map(str, names if isinstance(names, list) else [names]) if "." not in x]
    return {section for name in whole for section in _SECTIONS.get(name, ("network", "policy"))}
