"""The policy of the two latent-ODE recipes: DQN for discrete actions, and DDPG for continuous."""

import functools
from typing import Any, cast

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.data import Categorical
from torchrl.envs import EnvBase

from trl_explore.modules import (
    ActionCritic,
    ActionEncoder,
    DeterministicPolicy,
    NoisyActor,
    QActor,
    QNetwork,
    StateEncoder,
)
from trl_explore.objectives import NStepDDPGLoss, NStepDQNLoss
from trl_explore.recipes.common.settings import (
    as_setting_error,
)
from trl_explore.recipes.common.timed_config import TimedConfig as Config
from trl_explore.recipes.common.training import Training
from trl_explore.recipes.common.units import reward_scales, with_reward_scale
from trl_explore.runs import Optimizer, Pace, Polyak, ramp
from trl_explore.transforms import MixRewards

_MOST_BATCHES_AT_ONCE = 64


def state_keys(cfg: Config) -> list[str]:
    return ["observation", "latent"] if cfg.policy.use_latent else ["observation"]


def make_policy_networks(cfg: Config, env: EnvBase) -> dict[str, nn.Module]:
    """Return ``q_network``, or ``actor`` and ``critic``."""
    actions, sizes = env.action_spec_unbatched, cfg.policy.hidden_sizes

    def encoder() -> StateEncoder:
        size = env.full_observation_spec_unbatched["observation"].shape[0]
        latent_size = cfg.model.latent_size * cfg.policy.use_latent
        return StateEncoder(size, latent_size, env.rules.odometers if env.rules else ())

    with as_setting_error("policy"):
        if isinstance(actions, Categorical):
            return {"q_network": with_reward_scale(cfg.env, QNetwork(encoder(), actions.n, sizes))}
        actor = DeterministicPolicy(encoder(), actions, sizes)
        critic = ActionCritic(encoder(), actions.shape[0], sizes, layer_norm=cfg.policy.layer_norm)
    if getattr(cfg.env, "rescale_actions", False):
        critic.actions = ActionEncoder(actions, rescale=True)
    return {"actor": actor, "critic": with_reward_scale(cfg.env, critic)}


def make_actor(cfg: Config, networks: Any, epsilon: float, noise: float) -> QActor | NoisyActor:
    if "q_network" in networks:
        return QActor(networks.q_network, epsilon, in_keys=state_keys(cfg))
    return NoisyActor(networks.actor, noise, in_keys=state_keys(cfg))


def state_value(cfg: Config, networks: Any, *state: Tensor) -> Tensor:
    """Return what the policy expects from some states, in the reward's own units."""
    if "q_network" in networks:
        valuer: Any = networks.q_network
        value = valuer(*state).amax(-1)
    else:
        valuer = networks.critic
        value = valuer(*state, networks.actor(*state))[:, 0]
    value = value / valuer.reward_scale.factor if hasattr(valuer, "reward_scale") else value
    return value / cfg.policy.reward_scale


class PolicyLearning:
    """A policy's replay and updates, which are the same for real and for imagined steps.

    With a ``real_share``, that part of each batch comes from a second buffer, of ``real_env``.

    Attributes:
        actor: explores.
    """

    def __init__(
        self,
        run: Training,
        env: EnvBase,
        real_env: EnvBase | None = None,
        real_share: float = 0.0,
    ) -> None:
        cfg, accelerator, networks = cast(Config, run.cfg), run.accelerator, cast(Any, run.agent)
        self.run, self.cfg, keys = run, cfg, cfg.policy
        options: Any = {"gamma": keys.gamma, "in_keys": state_keys(cfg)}
        rates: dict[nn.Module, float]
        if "q_network" in networks:
            loss: Any = NStepDQNLoss(networks.q_network, double=keys.double, **options)
            rates = {networks.q_network: keys.lr}
        else:
            loss = NStepDDPGLoss(networks.actor, networks.critic, **options)
            rates = {networks.actor: keys.actor_lr, networks.critic: keys.lr}
        loss.to(accelerator.device).set_keys(reward="total_reward")
        clip = cfg.env.clip_streams
        scale = MixRewards(
            {"reward": keys.reward_scale}, clip_streams=clip, scales=reward_scales(networks)
        ).to(accelerator.device)

        def objective(batch: TensorDictBase) -> TensorDictBase:
            results = loss(scale(batch)).set("td_error", batch["td_error"][:, 0])
            if keys.saturation_weight and "actor" in networks:
                saturation = networks.actor.saturation(*(batch[x][:, 0] for x in state_keys(cfg)))
                results["loss_saturation"] = keys.saturation_weight * saturation
            return results

        self.optimizer = Optimizer(rates, eps=1e-8, max_grad_norm=keys.max_grad_norm)
        self.update = accelerator.update(
            objective, self.optimizer, after=Polyak(loss, keys.tau).step
        )
        self.copy_to_targets = Polyak(loss, 1.0).step
        self.actor = make_actor(cfg, networks, 1.0, keys.noise)
        self.pace = Pace(cfg.replay.warmup_frames, keys.frames_per_update)
        replay_of = functools.partial(
            cfg.replay.build,
            unroll=1,
            lookahead=keys.n_step - 1,
            alpha=cfg.replay.alpha,
            beta=cfg.replay.beta,
            eps=1e-3,
            observation_keys=state_keys(cfg),
            step_keys=["action", ("next", "reward"), ("next", "elapsed")],
        )
        self.buffer, self.real_size = replay_of(env), round(real_share * keys.batch_size)
        targets = {name: x for name, x in loss.named_children() if name.startswith("target_")}
        run.track(optimizer=self.optimizer, replay=self.buffer, **targets)
        if self.real_size:
            self.real_buffer = replay_of(real_env, alpha=0)
            run.track(real_replay=self.real_buffer)
        self.units = run.units(keys.gamma)

    def schedule(self, progress: float) -> None:
        """Set the learning rates and the exploration, for a share of the learning done."""
        keys = self.cfg.policy
        self.optimizer.decay(ramp(1, keys.final_lr_factor, progress))
        if isinstance(self.actor, QActor):
            self.actor.epsilon.fill_(ramp(1, keys.epsilon_end, progress / keys.epsilon_share))

    def keep_real(self, rollout: TensorDictBase) -> None:
        if self.real_size:
            self.real_buffer.extend(rollout)

    @torch.enable_grad()
    def learn_from(self, rollout: TensorDictBase) -> None:
        """Store a rollout, and take the updates that are due for it."""
        buffer, is_uniform = self.buffer, not self.cfg.replay.alpha
        size = self.cfg.policy.batch_size - self.real_size
        buffer.extend(rollout)
        self.units.update(rollout)
        due = self.pace.updates_due(buffer.write_count, rollout.numel())
        together = _MOST_BATCHES_AT_ONCE if is_uniform else 1
        for done in range(0, due, together):
            count = min(together, due - done)
            batches = buffer.sample(size * count).view(count, size, -1)
            if self.real_size:
                real = self.real_buffer.sample(self.real_size * count)
                batches = torch.cat([batches, real.view(count, self.real_size, -1)], dim=1)
            for batch in batches.unbind(0):
                self.run.log(results := self.update(batch))
                if not is_uniform:
                    buffer.update_priority(batch["index"][:size, 0], results["td_error"][:size])
                self.run.updates += 1
