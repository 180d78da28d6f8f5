"""One DQN for several tasks, with shared hidden layers (D'Eramo et al., ICLR 2020).

python recipes/multitask_dqn.py                        # CartPole, Acrobot and MountainCar
python recipes/multitask_dqn.py network.share=false    # its control
python recipes/multitask_dqn.py env=atari "env.id=[Pong,Freeway]"

python recipes/multitask_dqn.py "env.id=[CartPole-v1,MountainCar-v0]" out=runs/two
python recipes/multitask_dqn.py env.id=Acrobot-v1 shared.load=runs/two shared.frozen_until=1e4
"""

import copy
import math
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase

from trl_explore.data import SequenceReplayBuffer
from trl_explore.envs import TaskBatch
from trl_explore.modules import MultiTaskQNetwork, QActor
from trl_explore.recipes import dqn, launch
from trl_explore.recipes.common import (
    BaseAgent,
    ConvNetworkConfig,
    EnvConfig,
    Role,
    Training,
    as_setting_error,
    choice,
    count,
    dimension,
    fraction,
    observed_spec,
    section,
    setting,
    with_reward_scale,
)
from trl_explore.recipes.common.envs import AtariConfig
from trl_explore.recipes.common.own_envs import GymConfig, TorchRLConfig
from trl_explore.recipes.common.settings import walk
from trl_explore.runs import (
    SettingError,
    as_path,
    evaluate,
    load_weights,
    randomness_set_aside,
    read_weights,
    renamed,
    say,
)
from trl_explore.transforms import (
    EpisodeStarts,
    NormalizedEncoder,
    ObservationView,
    action_mask_key,
)

_CLASSIC = ["CartPole-v1", "Acrobot-v1", "MountainCar-v0"]


def _limits() -> Any:
    return setting(None, "time limit for each task; null: its own", low=1, each=int)


@dataclass
class GymTasksConfig(GymConfig):
    id: Any = setting(_CLASSIC, "the tasks: Gymnasium ids, or module:Name-v0", each=str, main=True)
    num_envs: int = dimension(4, "number of envs for each task", main=True)
    max_steps: Any = _limits()


@dataclass
class TorchRLTasksConfig(TorchRLConfig):
    id: Any = setting(
        "trl_explore.envs:Labyrinth", "the tasks, each as module:Class", each=str, main=True
    )
    num_envs: int = dimension(4, "number of envs for each task", main=True)
    max_steps: Any = _limits()


@dataclass
class AtariTasksConfig(AtariConfig):
    id: Any = setting(["Pong", "Freeway", "Breakout"], "the tasks: ALE games", each=str, main=True)
    num_envs: int = dimension(4, "number of envs for each task", main=True)
    max_steps: Any = _limits()


@dataclass
class NetworkConfig(ConvNetworkConfig):
    share: bool = setting(True, "share layers between tasks; false is the control")
    input_size: int = dimension(
        80, "for vectors: width of each task's own input layer", only="network.encoder=null"
    )
    shared_sizes: Any = setting([80, 80], "the shared layers' widths", low=1, each=int)
    activation: str = setting(
        "sigmoid", "activation after the last shared layer", choices=("sigmoid", "relu")
    )


@dataclass
class ActorConfig(dqn.ActorConfig):
    epsilon_start: Any = fraction(1.0, "initial epsilon, for each task", each=float)
    epsilon_end: Any = fraction(0.01, "final epsilon, for each task", each=float)
    decay_frames: Any = setting(
        5000, "for each task, its own frames over which epsilon decays", low=1, each=int
    )


@dataclass
class LearnerConfig(dqn.LearnerConfig):
    frames_per_update: float = setting(1, "steps of each task for each update", above=0, main=True)
    gamma: Any = fraction(0.99, "the discount, for each task", each=float, main=True)


@dataclass
class SharedConfig:
    load: str | None = setting(None, "a run folder to load the best shared layers from")
    frozen_until: int = count(0, "do not train the shared layers until this frame", low=0)


@dataclass
class ScoreConfig:
    every: int = count(7500, "frames between evaluations of each task", resumable=True, main=True)
    episodes: int = setting(
        8, "episodes of each task in such an evaluation", low=1, resumable=True, main=True
    )
    discounted: bool = setting(True, "whether a score is the discounted return")


@dataclass
class Config(dqn.QLearningConfig):
    TUNED = "multitask_dqn"

    env: EnvConfig = choice(
        "gym", {x.name: x for x in (GymTasksConfig(), TorchRLTasksConfig(), AtariTasksConfig())}
    )
    network: NetworkConfig = section(NetworkConfig)  # type: ignore[assignment]
    actor: ActorConfig = section(ActorConfig)
    learner: LearnerConfig = section(LearnerConfig)
    shared: SharedConfig = section(SharedConfig)
    score: ScoreConfig = section(ScoreConfig)

    @property
    def task_ids(self) -> list[str]:
        ids = vars(self.env)["id"]
        return ids if isinstance(ids, list) else [ids]

    @property
    def num_tasks(self) -> int:
        return len(self.task_ids)

    def for_each_task(self, value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value] * self.num_tasks

    def task(self, place: int) -> Self:
        """Return this config as that of one task alone."""
        env = replace(self.env, **self._own(self.env, place, "id", "max_steps"))
        actor = self._own(self.actor, place, "epsilon_start", "epsilon_end", "decay_frames")
        return replace(self, env=env, actor=replace(self.actor, **actor))

    def _own(self, holder: Any, place: int, *names: str) -> dict[str, Any]:
        return {name: self.for_each_task(getattr(holder, name))[place] for name in names}

    def check_together(self) -> None:
        super().check_together()
        if len(set(self.task_ids)) < self.num_tasks:
            raise SettingError(f"{self.env.as_typed} names a task twice.")
        for key, value, rules in walk(self):
            is_per_task = rules["each"] and key != "network.shared_sizes"
            if is_per_task and len(self.for_each_task(value)) != self.num_tasks:
                raise SettingError(
                    f"{key}={value} has {len(value)} values, but env.id has {self.num_tasks} "
                    "tasks: give one value, or one for each."
                )
        if self.network.observation_keys is not None:
            raise SettingError("With several tasks, choose entries with env.observation_keys.")
        if not self.network.share and (self.shared.load or self.shared.frozen_until):
            raise SettingError("shared.* cannot apply with network.share=false.")


def make_tasks(cfg: Config, device: torch.device, eval_episodes: int | None = None) -> EnvBase:
    """Return the training envs, or given the episodes of each task, envs to evaluate in."""
    tasks = {}
    role: Role = "learner" if eval_episodes is None else "evaluation"
    for place, name in enumerate(cfg.task_ids):
        own = cfg.task(place)
        # These apply once the tasks are joined.
        own.env.resize, own.env.grey, own.env.frame_stack = None, False, 1
        if eval_episodes is not None:
            limit = cfg.eval.max_steps or (own.env.max_steps if cfg.env.name != "atari" else None)
            own.eval = replace(cfg.eval, episodes=eval_episodes, max_steps=limit)
            own.env.num_envs = max(own.env.num_envs, 8)
        tasks[name] = own.env.build(own, device, role, join=True)
    with as_setting_error("env.id"):
        return cfg.env.with_frames(TaskBatch(tasks))


class Agent(BaseAgent):
    """The Q-network, and if its middle is shared a place for the best one."""

    cfg: Config
    q_network: MultiTaskQNetwork
    best_shared: nn.Module

    def __init__(self, cfg: Config, env: EnvBase) -> None:
        super().__init__(cfg, env)
        sizes, base = cfg.network, getattr(env, "base_env", env)
        envs = base.tasks.values() if env is base else [env] * cfg.num_tasks
        own = [x for task in envs if (x := sizes.own_encoder(task))]
        with as_setting_error("network.encoder" if own else "network.layers"):
            network = MultiTaskQNetwork.from_specs(
                [observed_spec(task) for task in envs],
                base.num_actions,
                input_size=sizes.input_size,
                shared_sizes=torch.tensor(sizes.shared_sizes).flatten().tolist(),
                activation=cast(Any, sizes.activation),
                layers=sizes.layers,
                share=sizes.share,
                encoders=own or None,
            )
        network.action_mask_key = action_mask_key(env)
        for place, block in enumerate(network.inputs):
            # It sees the joint observation, whose padding stays zero.
            view = ObservationView(env.full_observation_spec_unbatched["observation"])
            if getattr(cfg.env, "normalize_observations", False) and view.standardizes:
                network.inputs[place] = NormalizedEncoder(view, block)
        self.q_network = with_reward_scale(cfg.env, network, tasks=cfg.num_tasks)
        if sizes.share:
            self.best_shared = copy.deepcopy(network.shared)
        self.to(env.device)

    @classmethod
    def make_env(cls, cfg: Config, device: torch.device, role: Role = "learner") -> EnvBase:
        """The tasks share ``eval.episodes``."""
        episodes = math.ceil(cfg.eval.episodes / cfg.num_tasks)
        return make_tasks(cfg, device, episodes if role == "evaluation" else None)

    def evaluation_policy(self, env: EnvBase) -> QActor:
        return QActor(self.q_network, self.cfg.eval.epsilon, in_keys=["observation", "task"])

    def discount(self, env: EnvBase) -> Tensor:
        gammas = torch.tensor(self.cfg.for_each_task(self.cfg.learner.gamma), dtype=torch.float32)
        return gammas.to(self.device).repeat(env.batch_size[0] // len(gammas))

    def load_shared(self, source: str) -> None:
        """Call it before making the loss, so that the target network has those layers too."""
        with as_setting_error(f"shared.load={source}"):
            saved = renamed(read_weights(as_path(source)), {"best_shared": "shared"})
            if not saved:
                raise ValueError("It has no shared block: name a run of multitask_dqn that shares.")
            load_weights(self.q_network, saved, ["shared"])
        self.keep_shared_block()
        say(f"The shared block begins as the best of {source}.")

    def keep_shared_block(self) -> None:
        if self.cfg.network.share:
            self.best_shared.load_state_dict(self.q_network.shared.state_dict())

    def scores(self) -> TensorDict:
        """Return each task's score on fresh episodes."""
        keys = self.cfg.score
        with randomness_set_aside():
            agent = self.to_evaluate(make_tasks(self.cfg, self.device, keys.episodes))
            with closing(agent.env):
                gamma, episodes = agent.gamma if keys.discounted else None, keys.episodes
                played = evaluate(
                    agent.env, agent.policy, episodes * self.cfg.num_tasks, gamma, record=False
                )
        scores = played.returns if played.discounted is None else played.discounted
        return TensorDict({f"score_{x}": scores[own].mean() for x, own in played.tasks.items()})


class InTurn:
    """Each task's buffer, used as one. In rollouts, batches and indices, the tasks take turns."""

    def __init__(self, buffers: list[SequenceReplayBuffer]) -> None:
        self.buffers, self.sampler = buffers, buffers[0].sampler

    @property
    def write_count(self) -> int:
        return self.buffers[0].write_count

    def __len__(self) -> int:
        return len(self.buffers[0])

    def _shares(self, rows: Any) -> list[Any]:
        return [rows[place :: len(self.buffers)] for place in range(len(self.buffers))]

    def extend(self, rollout: TensorDictBase) -> Tensor:
        new = [x.extend(own) for x, own in zip(self.buffers, self._shares(rollout), strict=True)]
        return torch.stack(new, 1).flatten()

    def sample(self, size: int) -> TensorDictBase:
        return self._joined([x.sample(size // len(self.buffers)) for x in self._with_one_beta()])

    def __getitem__(self, index: Tensor) -> TensorDictBase:
        return self._joined([x[index[:: len(self.buffers)]] for x in self.buffers])

    def _with_one_beta(self) -> list[SequenceReplayBuffer]:
        for buffer in self.buffers:
            buffer.sampler.beta = self.sampler.beta
        return self.buffers

    def _joined(self, batches: list[TensorDictBase]) -> TensorDictBase:
        return torch.stack(batches, dim=1).flatten(0, 1)

    def update_priority(self, index: Tensor, priority: Tensor) -> None:
        for buffer, *own in zip(self.buffers, *map(self._shares, (index, priority)), strict=True):
            buffer.update_priority(*own)

    def state_dict(self) -> dict[str, Any]:
        return {str(place): buffer.state_dict() for place, buffer in enumerate(self.buffers)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for place, buffer in enumerate(self.buffers):
            buffer.load_state_dict(state[str(place)])


def train(cfg: Config) -> dict[str, Any]:
    run, tasks = Training(cfg), cfg.num_tasks

    # The envs and the networks.
    env = Agent.make_env(cfg, run.device)
    run.adopt(agent := Agent(cfg, env))
    if cfg.shared.load is not None and not run.has_checkpoint:
        agent.load_shared(cfg.shared.load)

    # The loss, with each task's own discount.
    network, mix, gamma = agent.q_network, agent.reward_mix([]), agent.discount(env)[:tasks]

    def prepare(batch: TensorDictBase) -> TensorDictBase:
        batch["gamma"] = gamma.repeat(len(batch) // tasks).unsqueeze(1).expand(batch.shape)
        return mix(batch)

    q_loss, private = dqn.make_q_loss(cfg, network, gamma=1.0), [network.inputs, network.heads]
    blocks = [nn.ModuleList(private), *([network.shared] if cfg.network.share else [])]

    # The loop.
    env, options = env.append_transform(EpisodeStarts()), {"stratified": cfg.replay.alpha > 0}
    buffer = InTurn([dqn.make_buffer(cfg, env, [], **options) for _ in range(tasks)])
    q_learning = dqn.QLearning(run, env, buffer, q_loss, prepare, blocks)
    run.track(best_score=(best_score := torch.tensor(-torch.inf, dtype=torch.float64)))
    with run.collecting(q_learning.collector):
        q_learning.explore()
        for rollout in run.rollouts():
            is_frozen = run.frames - rollout.numel() < cfg.shared.frozen_until
            q_learning.learn_from(rollout, frozen=network.shared if is_frozen else None)
            if run.just_passed_every(cfg.score.every) or run.fraction_done == 1:
                run.log(scores := agent.scores())
                if (total := sum(scores.values())) > best_score:
                    best_score.fill_(total)
                    agent.keep_shared_block()
            elif best_score == -torch.inf:  # Until the first score, the newest is the best.
                agent.keep_shared_block()
        return run.finish()


if __name__ == "__main__":
    launch(__name__)
