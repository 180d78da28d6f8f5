"""``encoder.load``: beginning a bonus's encoder as that of another run."""

from typing import Any

from torch import Tensor, nn

from trl_explore.objectives import EncoderLoss
from trl_explore.recipes.common.agent import BaseAgent
from trl_explore.recipes.common.bonus_config import BonusConfig, bonus_class
from trl_explore.recipes.common.bonuses import self_supervised_encoder
from trl_explore.recipes.common.classes import forbid_imports_from
from trl_explore.recipes.common.settings import as_setting_error
from trl_explore.runs import say
from trl_explore.runs.errors import SettingError
from trl_explore.runs.files import as_path
from trl_explore.runs.folder import read_config
from trl_explore.runs.weights import load_weights, read_weights, renamed


def take_sizes_of_loaded(encoder: Any, bonus: BonusConfig) -> None:
    """They go into this run's config, so that it opens without the other run."""
    with as_setting_error("encoder.load"):
        saved = read_config(as_path(encoder.load))[1]
    forbid_imports_from(as_path(encoder.load))
    name = saved.get("bonus", {}).get("name", "none")
    has_encoder = name != "none" and bonus_class(name).needs_encoder_loss
    if "name" not in saved.get("encoder", {}) or ("bonus" in saved and not has_encoder):
        raise SettingError(
            f"encoder.load={encoder.load} has no encoder to give: name a run of representations, "
            "or of r2d2_curiosity with bonus=lwm."
        )
    theirs = saved["encoder"]
    if encoder.name == "auto":
        encoder.name = theirs["name"]
    if (encoder.name == "iic") != (theirs["name"] == "iic"):
        raise SettingError(
            f"encoder={encoder.name} cannot begin as a run of encoder={theirs['name']}, since "
            "only iic has clusters: leave encoder= out."
        )
    for key in ("size", "layers", "clusters", "heads", "overclustering", "context_size"):
        setattr(encoder, key, theirs.get(key, getattr(encoder, key)))
    own = saved.get("bonus" if has_encoder else "network", {})
    if bonus.encoder is None and own.get("encoder") is not None:
        bonus.encoder, bonus.encoder_kwargs = own["encoder"], own["encoder_kwargs"]


def load_encoder(settings: Any, agent: BaseAgent, loss: EncoderLoss | None) -> None:
    """Apply ``encoder.load``. The loss's heads come too, if that run has the same ones."""
    with as_setting_error(f"encoder.load={settings.load}"):
        if (encoder := self_supervised_encoder(agent.bonuses)) is None:
            raise ValueError(
                "with encoder=auto, only images get an encoder, and this env has none."
            )
        saved = read_weights(as_path(settings.load))
        in_r2d2 = {"bonus.encoder": "encoder", f"{settings.name}_heads": settings.name}
        saved |= renamed(saved, in_r2d2)
        saved = _with_statistics_in_the_view(saved, agent)
        wanted = nn.ModuleDict({"encoder": encoder, **settings.heads_by_name(loss)})
        theirs = {name for name in saved if name.startswith(("encoder.", f"{settings.name}."))}
        load_weights(
            wanted, saved, list(wanted) if theirs == set(wanted.state_dict()) else ["encoder"]
        )
    fate = "stays frozen" if loss is None else f"goes on learning with {type(loss).__name__}"
    say(f"The encoder begins as that of {settings.load}, and {fate}.")


def _with_statistics_in_the_view(saved: dict[str, Tensor], agent: BaseAgent) -> dict[str, Tensor]:
    """A run of ``representations`` has them in its encoder, and a bonus has them beside it."""
    view = next(x.view for x in agent.bonuses if x.needs_encoder_loss)
    places = ("bonus.view", "encoder.view", "encoder.trunk.view")
    if view is not None and (statistics := renamed(saved, dict.fromkeys(places, "view"))):
        load_weights(nn.ModuleDict({"view": view}), statistics, ["view"])
    return {key.replace(".inner.", ".", 1): x for key, x in saved.items() if ".view." not in key}
