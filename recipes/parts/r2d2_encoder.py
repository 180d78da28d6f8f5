"""The encoder under the R2D2 recipe's world model: its loss, and loading a pretrained one."""

from torch import Tensor, nn
from torchrl.envs import EnvBase

from trl_explore.objectives import EncoderLoss
from trl_explore.recipes.configs.r2d2_curiosity.schema import R2D2Config
from trl_explore.recipes.parts.bonuses import (
    bonuses_in,
    self_supervised_encoder,
    with_the_bonuses_view,
)
from trl_explore.recipes.parts.encoders import heads_by_name, make_encoder_loss
from trl_explore.recipes.parts.errors import as_setting_error
from trl_explore.recipes.parts.random_play import standardize_on_random_play
from trl_explore.recipes.parts.units import as_the_bonus_sees
from trl_explore.recipes.parts.warm_start import has_checkpoint
from trl_explore.runs import Optimizer, say
from trl_explore.runs.files import as_path
from trl_explore.runs.weights import load_weights, read_weights, renamed
from trl_explore.transforms.networks import redraw


def add_encoder_loss(cfg: R2D2Config, env: EnvBase, networks: nn.ModuleDict) -> EncoderLoss | None:
    """Return any loss that trains the encoder. Its own networks join ``networks``."""
    encoder, settings = self_supervised_encoder(bonuses_in(networks)), cfg.encoder
    env = as_the_bonus_sees(cfg.bonus, env)[0]
    if encoder is not None and settings.standardize:
        standardize_on_random_play(encoder, env)
    if encoder is None or settings.frozen:
        return None
    loss = make_encoder_loss(settings, env, encoder, select_after=settings.pretrain_updates)
    # Not as a run of `representations` names them, or `init_from=` would take them alone.
    networks.update({f"{name}_heads": x for name, x in heads_by_name(settings, loss).items()})
    return None if loss is None else with_the_bonuses_view(loss, bonuses_in(networks))


def load_encoder(cfg: R2D2Config, networks: nn.ModuleDict, loss: EncoderLoss | None) -> None:
    """Apply ``encoder.load``. The loss's heads come too, if that run has the same ones."""
    settings = cfg.encoder
    if settings.load is None or has_checkpoint(cfg) or not cfg.bonus.scales:
        return
    with as_setting_error(f"encoder.load={settings.load}"):
        if (encoder := self_supervised_encoder(bonuses_in(networks))) is None:
            raise ValueError(
                "with encoder=auto, only images get an encoder, and this env has none."
            )
        saved = read_weights(as_path(settings.load))
        in_r2d2 = {"bonus.encoder": "encoder", f"{settings.name}_heads": settings.name}
        saved |= renamed(saved, in_r2d2)
        saved = _with_statistics_in_the_view(saved, networks)
        wanted = nn.ModuleDict({"encoder": encoder, **heads_by_name(settings, loss)})
        theirs = {name for name in saved if name.startswith(("encoder.", f"{settings.name}."))}
        load_weights(
            wanted, saved, list(wanted) if theirs == set(wanted.state_dict()) else ["encoder"]
        )
    fate = "stays frozen" if loss is None else f"goes on learning with {type(loss).__name__}"
    say(f"The encoder begins as that of {settings.load}, and {fate}.")


def _with_statistics_in_the_view(
    saved: dict[str, Tensor], networks: nn.Module
) -> dict[str, Tensor]:
    """A run of ``representations`` has them in its encoder, and a bonus has them beside it."""
    view = next(x.view for x in bonuses_in(networks) if x.needs_encoder_loss)
    places = ("bonus.view", "encoder.view", "encoder.trunk.view")
    if view is not None and (statistics := renamed(saved, dict.fromkeys(places, "view"))):
        load_weights(nn.ModuleDict({"view": view}), statistics, ["view"])
    return {key.replace(".inner.", ".", 1): x for key, x in saved.items() if ".view." not in key}


def reinitialize_heads(loss: EncoderLoss | None, optimizer: Optimizer) -> None:
    """Follow an encoder that has been re-initialised."""
    if loss is not None:
        redraw(loss.heads)
        loss.restart()
        optimizer.forget(loss)
