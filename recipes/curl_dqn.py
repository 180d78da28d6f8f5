"""DQN from pixels, with CURL's contrastive loss (Srinivas et al. 2020, arXiv:2004.04136).

python recipes/curl_dqn.py                         # catching a falling ball
python recipes/curl_dqn.py variant=augment_only    # the two controls
python recipes/curl_dqn.py variant=plain
python recipes/curl_dqn.py variant=reference       # CURL, and a Q-loss on plain frames
python recipes/curl_dqn.py preset=paper env.id=Pong
"""

import functools
from dataclasses import asdict, dataclass
from typing import Any, cast

from torch import nn
from torchrl.envs import Compose, EnvBase

from trl_explore.objectives import CURLLoss, shift_and_brighten
from trl_explore.recipes import dqn, launch
from trl_explore.recipes.common import (
    OWN_ENVS,
    EnvConfig,
    Training,
    clipping_setting,
    env_choice,
    eps_setting,
    has_large_image,
    optimizer_keys,
    section,
    setting,
)
from trl_explore.runs import Optimizer, SettingError
from trl_explore.transforms import (
    EpisodeStarts,
    RandomIntensity,
    RandomOverlay,
    RandomShift,
)

# Whether each variant has the contrastive loss, and whether its Q-loss sees augmented frames.
VARIANTS = {
    "curl": (True, True),
    "augment_only": (False, True),
    "plain": (False, False),
    "reference": (True, False),
}


@dataclass
class ContrastConfig:
    lr: float = setting(
        1e-4,
        "the encoder's learning rate on the contrastive loss",
        low=0,
        only="variant=curl,reference",
    )
    optimizer_eps: float = eps_setting(1e-8, only="variant=curl,reference")
    max_grad_norm: float | None = clipping_setting(None, only="variant=curl,reference")
    temperature: float | None = setting(
        0.1,
        "temperature of cosine scores; null: bilinear scores",
        above=0,
        only="variant=curl,reference",
    )
    key_update_rate: float = setting(
        0.05, "the key encoder's Polyak rate", above=0, high=1, only="variant=curl,reference"
    )


@dataclass
class AugmentConfig:
    max_shift: int = setting(4, "largest shift of a frame, in pixels", low=0)
    intensity: float = setting(
        0.05, "standard deviation of the change in intensity", low=0, high=0.5
    )
    overlay: float = setting(
        0.0, "largest share of a random texture that is blended into a frame", low=0, high=0.9
    )


@dataclass
class Config(dqn.QLearningConfig):
    TUNED = "curl_dqn"

    env: EnvConfig = env_choice("catch", "catch", "atari", *OWN_ENVS, "craftax")
    variant: str = setting(
        "curl",
        "which parts of CURL to use; reference: no augmentation in the Q-loss",
        choices=tuple(VARIANTS),
        main=True,
    )
    curl: ContrastConfig = section(ContrastConfig)
    augment: AugmentConfig = section(AugmentConfig)

    def check_together(self) -> None:
        super().check_together()
        has_weights = self.network.layers != [] or self.network.encoder
        if VARIANTS[self.variant][0] and (self.replay.batch_size < 2 or not has_weights):
            raise SettingError("CURL needs network.layers, and replay.batch_size of 2 or more.")


class Agent(dqn.Agent):
    """The Q-network, and the heads of the contrastive loss if the variant has one."""

    curl_loss: CURLLoss | None

    def __init__(self, cfg: Config, env: EnvBase) -> None:
        if not has_large_image(env):
            raise SettingError(
                f"{cfg.env.as_typed} has no image of 36 pixels a side or more for curl_dqn to "
                "augment: use the dqn recipe."
            )
        super().__init__(cfg, env)
        loss, encoder = None, self.q_network.encoder
        if VARIANTS[cfg.variant][0]:
            loss = CURLLoss(
                encoder,
                cast(int, encoder.out_features),
                temperature=cfg.curl.temperature,
                key_update_rate=cfg.curl.key_update_rate,
                augment=functools.partial(shift_and_brighten, **asdict(cfg.augment)),
            ).to(env.device)
            self.curl = loss.heads
        vars(self)["curl_loss"] = (
            loss  # Not assigned, or `weights.pt` would hold the encoder twice.
        )


def make_augmentation(cfg: Config) -> Compose:
    """Return what the Q-loss's frames go through. An observation and its successor differ."""
    steps = [
        RandomShift(cfg.augment.max_shift, share_across_keys=False),
        RandomIntensity(cfg.augment.intensity, share_across_keys=False),
    ]
    if cfg.augment.overlay:
        steps.append(RandomOverlay(cfg.augment.overlay, share_across_keys=False))
    return Compose(*steps)


def train(cfg: Config) -> dict[str, Any]:
    run = Training(cfg)

    # The env and the networks.
    env = Agent.make_env(cfg, run.device)
    run.adopt(agent := Agent(cfg, env))
    network, curl_loss, options = agent.q_network, agent.curl_loss, dict[str, Any]()

    # The losses. Each has an optimiser of its own, so neither one's scale drowns the other.
    augment = make_augmentation(cfg).forward if VARIANTS[cfg.variant][1] else None
    q_loss = dqn.make_q_loss(cfg, network, augment=augment)
    if curl_loss is not None:
        if "curl" not in run.loaded:
            curl_loss.restart()  # The encoder may have been loaded without its key encoder.
        rates: dict[nn.Module, float] = {curl_loss: cfg.curl.lr}
        optimizer = Optimizer(rates, kind=cfg.learner.optimizer, **optimizer_keys(cfg.curl))
        update_encoder = run.accelerator.update(
            lambda batch: curl_loss(batch.select("observation")[:, 0]),
            optimizer,
            curl_loss.after_update,
        )
        options["on_batch"] = lambda batch: run.log(update_encoder(batch))
        run.track(curl_optimizer=optimizer)

    # The loop.
    env = env.append_transform(EpisodeStarts())
    buffer, mix = dqn.make_buffer(cfg, env, []), agent.reward_mix([])
    q_learning = dqn.QLearning(run, env, buffer, q_loss, mix, [network], **options)
    with run.collecting(q_learning.collector):
        q_learning.explore()
        for rollout in run.rollouts():
            q_learning.learn_from(rollout)
        return run.finish()


if __name__ == "__main__":
    launch(__name__)
