"""Soft actor-critic with any exploration bonus (Haarnoja et al. 2018; Sukhija et al. 2025).

It is TorchRL's own SACLoss on a stock flat buffer, so it also shows how to add a bonus to
off-policy code: follow each rollout, store no bonus, and rescore each sample.

python recipes/sac_bonus.py                                      # MountainCarContinuous-v0
python recipes/sac_bonus.py bonus=none                           # the control
python recipes/sac_bonus.py bonus=rnd
python recipes/sac_bonus.py env=dmc env.id=cartpole_swingup_sparse
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import Bounded, ReplayBuffer, TensorStorage
from torchrl.envs import EnvBase
from torchrl.objectives import SACLoss

from trl_explore.data import allocate, first_rows
from trl_explore.functional import leaves
from trl_explore.modules import SoftCritic, SquashedActor, SquashedPolicy
from trl_explore.objectives import MaxInfoSACLoss, list_in_keys
from trl_explore.recipes import launch
from trl_explore.recipes.common import (
    OWN_ENVS,
    BaseAgent,
    BonusChoices,
    BonusConfig,
    BonusLayersConfig,
    ConvNetworkConfig,
    EnvConfig,
    EvalConfig,
    OverlapConfig,
    RunConfig,
    StorageConfig,
    Training,
    as_setting_error,
    bonus_losses_and_rates,
    choice,
    dimension,
    env_choice,
    fraction,
    make_bonuses,
    make_scorers,
    normalized,
    optimizer_keys,
    reinitialize,
    scored_example,
    section,
    setting,
    with_reward_scale,
)
from trl_explore.runs import (
    GraphCollector,
    Optimizer,
    Pace,
    Polyak,
    SettingError,
    as_path,
    check_replay_fits,
    ramp,
)
from trl_explore.transforms import EpisodeStarts, IntrinsicReward, MaxInfoReward

# The observation as the policy and the critics read it. A bonus reads the env's own.
_SEEN = "seen"
_MOST_BYTES_AT_ONCE = 2**22


@dataclass
class NetworkConfig(ConvNetworkConfig):
    hidden_sizes: list[int] = setting(
        [256, 256], "hidden widths, in the policy and each critic", main=True
    )
    critics: int = setting(2, "number of critics; the lowest value is used", low=1, high=64)


@dataclass
class ReplayConfig(StorageConfig):
    batch_size: int = dimension(256, "transitions in a batch", main=True)


@dataclass
class LearnerConfig:
    frames_per_update: float = setting(1, "steps collected for each update", above=0, main=True)
    gamma: float = fraction(0.99, "the discount factor", main=True)
    lr: float = setting(3e-4, "learning rate of the policy and the critics", low=0, main=True)
    final_lr_factor: float = fraction(
        1.0, "learning rates decay linearly to this share of their first values"
    )
    tau: float = setting(0.005, "the target networks' Polyak rate", above=0, high=1)
    temperature: float = setting(1.0, "initial weight of the entropy", above=0)
    temperature_lr: float = setting(
        3e-4, "learning rate of that weight and of maxinfo's; 0: fixed weights", low=0
    )
    target_entropy: float = setting(
        -1.0, "target entropy for each dimension of an action in [-1, 1]"
    )


@dataclass
class SACEvalConfig(EvalConfig):
    greedy: bool = setting(True, "take the policy's mean in place of a sample", resumable=True)


@dataclass
class Config(RunConfig):
    TUNED = "sac_bonus"

    env: EnvConfig = env_choice("gym", *OWN_ENVS, "dmc")
    eval: SACEvalConfig = section(SACEvalConfig)
    network: NetworkConfig = section(NetworkConfig)
    actor: OverlapConfig = section(OverlapConfig)
    replay: ReplayConfig = section(ReplayConfig)
    learner: LearnerConfig = section(LearnerConfig)
    bonus: BonusConfig = choice("maxinfo", BonusChoices(BonusConfig))
    encoder: BonusLayersConfig = section(BonusLayersConfig)

    @property
    def is_maxinfo(self) -> bool:
        """Whether the first bonus enters the loss, in place of the reward."""
        return self.bonus.name != "none" and issubclass(
            self.bonus.kinds[self.bonus.name], MaxInfoReward
        )

    def check_together(self) -> None:
        super().check_together()
        self.replay.check_warms_up(self.total_frames)
        if self.replay.capacity < (steps := self.env.num_envs * self.actor.steps_per_turn):
            raise SettingError(
                f"replay.capacity={self.replay.capacity} cannot hold one rollout: raise it to "
                f"{steps}, or lower env.num_envs or actor.steps_per_turn."
            )
        if self.is_maxinfo and (self.bonus.times or self.bonus.normalizer == "return"):
            raise SettingError(
                "bonus=maxinfo also scores actions that were never taken, so it takes neither "
                "bonus.times nor bonus.normalizer=return."
            )


class Agent(BaseAgent):
    """``view`` standardises the observation for the policy and the critics."""

    cfg: Config
    policy: SquashedPolicy

    def __init__(self, cfg: Config, env: EnvBase) -> None:
        super().__init__(cfg, env)
        sizes, actions = cfg.network, env.action_spec_unbatched
        if not isinstance(actions, Bounded):
            raise SettingError(
                f"{cfg.env.as_typed} has discrete actions, and SAC needs continuous ones: use dqn "
                "or ppo_bonus."
            )

        def make(kind: Any) -> Any:
            width = (sizes.hidden_sizes or [128])[0]
            encoder = sizes.build_encoder(env, width, hidden_size=width, flatten="all")
            with as_setting_error(f"{cfg.env.as_typed} network.hidden_sizes={sizes.hidden_sizes}"):
                return kind(encoder, actions, sizes.hidden_sizes).to(env.device)

        first = {"entropy": cfg.learner.temperature} | (
            {"information": 1.0} if cfg.is_maxinfo else {}
        )
        logs = {name: torch.tensor(x, device=env.device).log() for name, x in first.items()}
        self.view = normalized(nn.Identity(), env, sizes.observation_keys)
        self.policy = make(SquashedPolicy)
        self.critics = nn.ModuleList(make(SoftCritic) for _ in range(sizes.critics))
        self.temperatures = with_reward_scale(cfg.env, nn.ParameterDict(logs))
        self.update(make_bonuses(cfg.bonus, env, cfg.encoder))

    def evaluation_policy(self, env: EnvBase) -> SquashedActor:
        return SquashedActor(self.policy, self.view, greedy=self.cfg.eval.greedy)


def make_loss(cfg: Config, agent: Agent) -> SACLoss:
    """Return TorchRL's loss, on the very tensors that ``agent`` holds and saves."""
    policy, temperatures = agent.policy, agent.temperatures
    reach = (policy.high - policy.low) / 2
    actor = policy.as_probabilistic(_SEEN)
    critics = [
        TensorDictModule(x, [_SEEN, "action"], ["state_action_value"]) for x in agent.critics
    ]
    options: dict[str, Any] = {
        "num_qvalue_nets": len(critics),
        "loss_function": "l2",
        "target_entropy": (cfg.learner.target_entropy + reach.log()).sum().item(),
    }
    if cfg.is_maxinfo:
        bonus: Any = agent["bonus"]
        loss = MaxInfoSACLoss(actor, critics, bonus, **options)
        loss.log_weight = temperatures["information"]
    else:
        loss = SACLoss(actor, critics, **options)
    loss.log_alpha = temperatures["entropy"]
    loss.set_keys(reward="total_reward")
    loss.make_value_estimator(gamma=cfg.learner.gamma)
    loss.to(reach.device)
    # The loss stacks copies of the critics' weights. Make each critic a view of its row.
    for place, critic in enumerate(critics):
        for name, weight in (*critic.named_parameters(), *critic.named_buffers()):
            weight.data = loss.qvalue_network_params[tuple(name.split("."))].data[place]
    # Both are made at first use, which would compile the update a second time.
    list_in_keys(loss)
    _ = loss.target_entropy
    return loss


def stored_keys(bonuses: list[IntrinsicReward]) -> list[NestedKey]:
    """A bonus's value is not among them, since it is scored again on each sample."""
    after = [("next", key) for key in ("observation", "reward", "done", "terminated")]
    needed = [key for bonus in bonuses for key in (*bonus.in_keys, *bonus.step_keys)]
    return list(dict.fromkeys(["observation", "action", *after, *needed]))


def make_flat_buffer(cfg: Config, env: EnvBase, bonuses: list[IntrinsicReward]) -> ReplayBuffer:
    replay, device = cfg.replay, cfg.replay.place_for(env)
    step = leaves(scored_example(env, bonuses).select(*stored_keys(bonuses))[0])
    needed = replay.capacity * sum(value.nbytes for value in step.values())
    check_replay_fits(needed, device, replay.memmap_dir)
    folder = None if replay.memmap_dir is None else as_path(replay.memmap_dir)
    columns = {
        key: allocate((replay.capacity, *value.shape), value.dtype, device, folder)
        for key, value in step.items()
    }
    storage = TensorStorage(TensorDict(columns, [replay.capacity], device), device=device)
    buffer = ReplayBuffer(storage=storage)
    buffer.empty()
    return buffer


def batches(buffer: ReplayBuffer, count: int, size: int) -> Iterator[TensorDictBase]:
    """Yield uniform samples. No update changes them, so many are sampled at once."""
    if count and len(buffer):  # A resume may have left replay out.
        step_bytes = sum(value.nbytes for value in leaves(buffer[:1]).values())
        together = max(1, _MOST_BYTES_AT_ONCE // (size * step_bytes))
        for done in range(0, count, together):
            yield from buffer.sample(size * min(together, count - done)).split(size)


class FlatReplayState:
    """Save the steps that a buffer holds. Its own ``state_dict`` has the empty slots too."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self.buffer = buffer

    def state_dict(self) -> dict[str, Any]:
        count = len(self.buffer)
        kept = self.buffer[:count].apply(lambda x: first_rows(x, count)).to_dict()
        return {"steps": kept, "count": count, "writer": self.buffer.writer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.buffer.empty()
        if state["count"]:
            self.buffer.extend(TensorDict(state["steps"], [state["count"]]))
        self.buffer.writer.load_state_dict(state["writer"])


def train(cfg: Config) -> dict[str, Any]:
    run, learner = Training(cfg), cfg.learner

    # The env and the networks.
    env = Agent.make_env(cfg, run.device)
    run.adopt(agent := Agent(cfg, env))
    bonuses, scorers = agent.bonuses, make_scorers(agent.bonuses)

    # The losses. MaxInfoSAC's own loss scores and trains its bonus. Any other joins the reward.
    sac_loss, added = make_loss(cfg, agent), bonuses[1:] if cfg.is_maxinfo else bonuses
    mix = agent.reward_mix(added)
    balance = run.balance(cfg.bonus, [mix], "policy")
    bonus_losses, _ = bonus_losses_and_rates(added, cfg.bonus.lr, rescore=True)

    def objective(batch: TensorDictBase) -> TensorDictBase:
        steps, losses = batch.unsqueeze(-1), TensorDict()  # Each step is a sequence of its own.
        for bonus_loss in bonus_losses:
            losses.update(bonus_loss(steps))
        batch = mix(steps).squeeze(-1)
        for side in (batch, batch["next"]):
            side[_SEEN] = agent.view(side["observation"])
        return losses.update(sac_loss(batch))

    rates = dict.fromkeys([agent.policy, sac_loss.qvalue_network_params], learner.lr)
    optimizer = Optimizer(rates | {agent.temperatures: learner.temperature_lr}, eps=1e-8)
    optimizer.add(bonus_losses_and_rates(bonuses, cfg.bonus.lr)[1], **optimizer_keys(cfg.bonus))
    targets = Polyak(sac_loss, learner.tau)
    update = run.accelerator.update(objective, optimizer, after=targets.step)

    # Replay and the collector.
    env = env.append_transform(EpisodeStarts())
    buffer, stored = make_flat_buffer(cfg, env, bonuses), stored_keys(bonuses)
    actor, steps = SquashedActor(agent.policy, agent.view), cfg.actor.steps_per_turn
    collector = GraphCollector(env, actor, run.accelerator, steps, cfg.total_frames)
    pace = Pace(cfg.replay.warmup_frames, learner.frames_per_update)
    units = run.units(learner.gamma)
    add_bonuses = run.following(scorers)  # Writes any state and episodic factor that replay keeps.
    run.track(optimizer=optimizer, targets=targets, replay=FlatReplayState(buffer))

    def warm_up_at_random() -> None:
        actor.at_random.fill_("policy" not in run.loaded and run.frames < pace.warmup_frames)

    def take_updates(count: int) -> None:
        for batch in batches(buffer, count, cfg.replay.batch_size):
            run.log(update(batch))
            run.updates += 1

    # The loop.
    take = run.overlapping(take_updates, env, cfg.actor)
    with run.collecting(collector):
        warm_up_at_random()
        for rollout in run.rollouts(add_bonuses):
            units.update(rollout)
            run.log(balance.update(rollout, run.fraction_done))
            if run.just_passed(cfg.bonus.reinit_at):
                reinitialize(scorers, optimizer)
            buffer.extend(rollout.select(*stored).reshape(-1))
            optimizer.decay(ramp(1, learner.final_lr_factor, run.fraction_done))
            take(pace.updates_due(buffer.write_count, rollout.numel()))
            warm_up_at_random()
        return run.finish()


if __name__ == "__main__":
    launch(__name__)
