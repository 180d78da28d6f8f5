"""DreamerV3 with Curious Replay and Plan2Explore (Hafner et al. 2023; Kauvar et al. 2023).

python recipes/curious_dreamer.py                                  # CartPole-v1
python recipes/curious_dreamer.py replay=uniform                   # its control
python recipes/curious_dreamer.py env=changing                     # a new object appears
python recipes/curious_dreamer.py env=craftax                      # a model of the map's tiles
python recipes/curious_dreamer.py env=dmc behaviour=plan2explore explore.until=2e4
python recipes/curious_dreamer.py preset=paper                     # Crafter, for a GPU
"""

import functools
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, cast

import torch
from omegaconf import MISSING
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.envs import EnvBase
from torchrl.modules import symexp

from trl_explore.data import MODES, CuriousSampler, SequenceReplayBuffer
from trl_explore.envs import ChangingRoom, CrafterScore, SplitImages
from trl_explore.modules import (
    DreamerActor,
    DreamerBehaviour,
    DreamerSizes,
    DreamerWorldModel,
    LatentEnsemble,
    TileWorldModel,
    VectorModel,
    WorldModel,
    is_vector,
)
from trl_explore.objectives import (
    DreamerBehaviourLoss,
    DreamerModelLoss,
    EnsembleLoss,
    TileModelLoss,
    dreamer_open_loop,
)
from trl_explore.recipes import launch
from trl_explore.recipes.common import (
    USUAL_ENVS,
    BaseAgent,
    CuriousReplayConfig,
    EnvConfig,
    Role,
    RunConfig,
    Training,
    TurnConfig,
    as_setting_error,
    by_name,
    choice,
    count,
    dimension,
    env_choice,
    fraction,
    random_play,
    refuse_action_masks,
    section,
    setting,
    with_reward_scale,
)
from trl_explore.runs import (
    LeanCollector,
    Optimizer,
    Pace,
    SettingError,
    ramp,
    randomness_set_aside,
    save_predictions_gif,
)
from trl_explore.transforms import AgentMemory

_CONTEXT = 5  # The steps that the model sees before it predicts.
_KEYS_OF_LATENTS = (
    *(f"model.{x}" for x in ("belief", "variables", "classes", "blocks", "standardize")),
    *(f"learner.{x}" for x in ("dynamics_weight", "representation_weight", "free_nats")),
)


@dataclass
class ModelConfig:
    name: str = MISSING
    belief: int = dimension(128, "width of the deterministic state")
    units: int = dimension(64, "width of every hidden layer")
    layers: int = setting(2, "hidden layers in each head", low=1)
    depth: int = dimension(4, "channels of the first convolution, for images or tiles")
    variables: int = setting(8, "categorical variables in the stochastic state", low=1)
    classes: int = setting(8, "classes of each categorical variable", low=2)
    blocks: int = setting(1, "blocks of the recurrent weights; it must divide model.belief", low=1)
    bins: int = setting(63, "outputs of the reward and value heads", low=2)
    standardize: bool = setting(False, "standardise vectors with statistics from random play")
    actor_scale: float = setting(0.01, "scale of an actor's initial output weights", low=0)


def _published(name: str, belief: int, units: int, layers: int, depth: int) -> ModelConfig:
    return ModelConfig(name, belief, units, layers, depth, 32, 32, 8, 255)


MODELS = {
    "cpu": ModelConfig("cpu"),
    "tiles": ModelConfig("tiles", units=256, depth=32),
    "s": _published("s", 512, 512, 2, 32),
    "m": _published("m", 1024, 640, 3, 48),
    "l": _published("l", 2048, 768, 4, 64),
    "xl": _published("xl", 4096, 1024, 5, 96),
    "paper": _published("paper", 4096, 1024, 5, 96),  # preset=paper sizes it for the env.
}


@dataclass
class ReplayConfig(CuriousReplayConfig):
    batch_size: int = dimension(16, "windows in a batch", main=True)
    length: int = setting(64, "steps in a window", low=2)


@dataclass
class LearnerConfig:
    train_ratio: float = setting(32, "steps replayed for each step collected", above=0, main=True)
    model_lr: float = setting(1e-4, "the world model's learning rate", low=0, main=True)
    actor_lr: float = setting(3e-5, "the actors' learning rate", low=0, main=True)
    critic_lr: float = setting(3e-5, "the critics' learning rate", low=0, main=True)
    final_lr_factor: float = fraction(
        1.0, "learning rates decay linearly to this share of their first values"
    )
    observation_weight: float = setting(
        1.0, "weight of the observation's reconstruction error", low=0
    )
    dynamics_weight: float = setting(0.5, "weight of the KL that trains the prior", low=0)
    representation_weight: float = setting(0.1, "weight of the KL that trains the posterior", low=0)
    free_nats: float = setting(1.0, "free nats: a KL below this is not penalised", low=0)
    horizon: int = dimension(15, "steps imagined from each state", main=True)
    imagine_every: int = setting(1, "imagine from one in this many of a window's states", low=1)
    gamma: float = fraction(1 - 1 / 333, "the discount factor", main=True)
    lmbda: float = fraction(0.95, "the lambda of the returns")
    entropy_coeff: float = setting(3e-4, "the weight of an actor's entropy", low=0, main=True)
    barrier_coeff: float = setting(
        0.0, "weight of a log barrier that keeps every discrete action possible", low=0
    )
    tau: float = setting(0.02, "the slow critic's Polyak rate", above=0, high=1)
    continues: str = setting(
        "mode",
        "how the predicted continue flag ends an imagined episode",
        choices=("mode", "probability"),
    )
    gradient: str = setting(
        "auto",
        "the actor's gradient estimator; auto: dynamics for continuous actions",
        choices=("auto", "reinforce", "dynamics"),
    )


@dataclass
class ExploreConfig:
    until: int = count(0, "the frame at which the task's actor takes over; 0: never", low=0)
    reward_weight: float = setting(
        1.0, "plan2explore: the task's reward's weight", low=0, only="behaviour=plan2explore"
    )
    disagreement_weight: float = setting(
        0.1, "plan2explore: the disagreement's weight", above=0, only="behaviour=plan2explore"
    )
    members: int = setting(
        8, "plan2explore: number of ensemble members", low=2, only="behaviour=plan2explore"
    )
    lr: float = setting(
        1e-4, "plan2explore: the ensemble's learning rate", low=0, only="behaviour=plan2explore"
    )

    @property
    def weights(self) -> dict[str, float]:
        reward = {"reward": self.reward_weight} if self.reward_weight else {}
        return reward | {"disagreement": self.disagreement_weight}


@dataclass
class Config(RunConfig):
    TUNED = "curious_dreamer"

    env: EnvConfig = env_choice("gym", *USUAL_ENVS, "dmc", "crafter", "changing", "catch")
    behaviour: str = setting(
        "greedy",
        "the policy that collects data",
        choices=("greedy", "random", "plan2explore"),
        main=True,
    )
    model: ModelConfig = choice("cpu", MODELS)
    replay: ReplayConfig = choice("curious", by_name(ReplayConfig, MODES))
    actor: TurnConfig = section(TurnConfig, steps_per_turn=1)
    learner: LearnerConfig = section(LearnerConfig)
    explore: ExploreConfig = section(ExploreConfig)

    @property
    def frames_per_update(self) -> float:
        return self.replay.batch_size * self.replay.length / self.learner.train_ratio

    def check_together(self) -> None:
        super().check_together()
        self.replay.check_holds(self.replay.length, "replay.length", self.env.num_envs)
        self.replay.check_warms_up(self.total_frames)
        if self.model.belief % self.model.blocks:
            raise SettingError(
                f"model.blocks={self.model.blocks} must divide model.belief={self.model.belief}."
            )
        if self.model.name == "tiles":
            for key, needs_latents in (
                ("behaviour=plan2explore", self.behaviour == "plan2explore"),
                ("replay=td", self.replay.name == "td"),
                ("learner.gradient=dynamics", self.learner.gradient == "dynamics"),
            ):
                if needs_latents:
                    raise SettingError(f"{key} needs a latent model, such as model=cpu.")

    def unused_keys(self) -> dict[str, str]:
        reason = "this recipe's model has model.standardize instead"
        unused = super().unused_keys() | {"env.normalize_observations": reason}
        latent = _KEYS_OF_LATENTS if self.model.name == "tiles" else ()
        return unused | dict.fromkeys(latent, "model=tiles has no latent state")


class Agent(BaseAgent):
    """The world model and the task's behaviour. The last two are Plan2Explore's."""

    world: WorldModel
    task: DreamerBehaviour
    explorer: DreamerBehaviour
    ensemble: LatentEnsemble

    def __init__(self, cfg: Config, env: EnvBase) -> None:
        super().__init__(cfg, env)
        sizes = DreamerSizes(**{x.name: getattr(cfg.model, x.name) for x in fields(DreamerSizes)})
        has_tiles = cfg.model.name == "tiles"
        kind: Any = TileWorldModel if has_tiles else DreamerWorldModel
        with as_setting_error("model=tiles does not fit, unlike model=cpu" if has_tiles else "env"):
            world = kind.from_env(env, sizes, observation_keys(env))
        behaviour = functools.partial(DreamerBehaviour, world, actor_scale=cfg.model.actor_scale)
        self.world, self.task = with_reward_scale(cfg.env, world, most=1), behaviour()
        if cfg.behaviour == "plan2explore":
            self.explorer = behaviour(list(cfg.explore.weights))
            self.ensemble = LatentEnsemble(world, cfg.explore.members)

    @classmethod
    def make_env(cls, cfg: Config, device: torch.device, role: Role = "learner") -> EnvBase:
        env = super().make_env(cfg, device, role)
        refuse_action_masks(cfg, env, "Dreamer")
        return env if (apart := SplitImages.of(env)) is None else env.append_transform(apart)

    def attach(self, env: EnvBase) -> EnvBase:
        size = self.world.state_size
        if isinstance(self.world, TileWorldModel):  # It remembers rewards in its own units.
            env = env.append_transform(self.reward_mix([]))
            return env.append_transform(AgentMemory(size, reward_key="total_reward"))
        return env.append_transform(AgentMemory(size))

    def evaluation_policy(self, env: EnvBase) -> DreamerActor:
        """The task's behaviour samples its actions in evaluation too."""
        return DreamerActor(self.world, self.task)


def observation_keys(env: EnvBase) -> list[str]:
    return next((x.keys for x in env.modules() if isinstance(x, SplitImages)), ["observation"])


def standardize_vectors(world: DreamerWorldModel, env: EnvBase) -> None:
    specs = env.full_observation_spec_unbatched
    vectors = {
        name: sense
        for name, sense in world.senses.items()
        if isinstance(sense, VectorModel) and is_vector(specs[world.observation_keys[name]])
    }
    if vectors:
        play = random_play(env)
        for key, sense in vectors.items():
            sense.standardize_on(play[world.observation_keys[key]])


def make_model_loss(cfg: Config, agent: Agent) -> DreamerModelLoss | TileModelLoss:
    world: Any = agent.world
    loss: DreamerModelLoss | TileModelLoss
    if isinstance(world, TileWorldModel):
        loss = TileModelLoss(world, tile_weight=cfg.learner.observation_weight)
    else:
        keys = ["observation_weight", "dynamics_weight", "representation_weight", "free_nats"]
        options = {x: getattr(cfg.learner, x) for x in (*keys, "gamma")}
        critic = agent.task.critics["reward"] if cfg.replay.name == "td" else None
        loss = DreamerModelLoss(world, critic=critic, **options)
    loss.set_keys(reward="total_reward")
    return loss


def make_behaviour_losses(cfg: Config, agent: Agent) -> dict[str, DreamerBehaviourLoss]:
    """Return each behaviour's loss, by the suffix of the metrics that it logs."""
    keys = ["horizon", "imagine_every", "gamma", "lmbda", "entropy_coeff", "tau"]
    keys += ["barrier_coeff", "gradient", "continues"]
    world, options = agent.world, {key: getattr(cfg.learner, key) for key in keys}
    losses = {"": DreamerBehaviourLoss(world, agent.task, **options)}
    if "explorer" in agent:
        options |= {"weights": cfg.explore.weights, "ensemble": agent.ensemble}
        losses["_explorer"] = DreamerBehaviourLoss(world, agent.explorer, **options)
    return losses


def behaviour_rates(cfg: Config, agent: Agent) -> dict[nn.Module, float]:
    rates: dict[nn.Module, float]
    rates = {agent.ensemble: cfg.explore.lr} if "ensemble" in agent else {}
    for behaviour in agent.values():
        if isinstance(behaviour, DreamerBehaviour):
            rates[behaviour.actor] = cfg.learner.actor_lr
            rates |= {x.online: cfg.learner.critic_lr for x in behaviour.critics.values()}
    return rates


def save_open_loop(world: DreamerWorldModel, buffer: SequenceReplayBuffer, folder: Path) -> None:
    """Draw the truth, the open-loop prediction and the error, for six windows of replay."""
    if len(buffer):
        windows = buffer[buffer.indices()[torch.linspace(0.5, 1, 6).mul(len(buffer) - 1).long()]]
        drawn = dreamer_open_loop(world, windows.to(world.two_hot.bins.device), _CONTEXT)
        for key, (truth, prediction) in drawn.items():
            save_predictions_gif(
                folder / f"predictions{key.removeprefix('observation').removeprefix('pixels')}.gif",
                truth,
                prediction,
                _CONTEXT,
            )


def new_object_error(world: DreamerWorldModel) -> TensorDictBase:
    """Return the squared error of the ball's plane, one step ahead, on held-out episodes.

    They are the same at every call. Predicting an empty room scores 1.
    """
    with randomness_set_aside():
        torch.manual_seed(2**62 + 1)  # No run has this seed.
        room = ChangingRoom(256, change_at=0, device=world.two_hot.bins.device)
        truth, prediction = dreamer_open_loop(world, room.rollout(_CONTEXT + 1), _CONTEXT)[
            "observation"
        ]
    error = (symexp(prediction) - symexp(truth)) * world.senses["observation"].scale.std
    ball = error[:, -1].chunk(2, -1)[1]
    return TensorDict(new_object_error=ball.square().sum(1).mean())


def train(cfg: Config) -> dict[str, Any]:
    run, learner = Training(cfg), cfg.learner

    # The env and the networks.
    env = Agent.make_env(cfg, run.device)
    agent = Agent(cfg, env)
    if cfg.model.standardize and isinstance(agent.world, DreamerWorldModel):
        standardize_vectors(agent.world, env)
    run.adopt(agent)
    world, env = agent.world, agent.attach(env)

    # The losses: the model's on replay, and then each behaviour's in imagination.
    model_loss, mix = make_model_loss(cfg, agent), agent.reward_mix([])
    behaviour_losses = make_behaviour_losses(cfg, agent)
    ensemble_loss = EnsembleLoss(agent.ensemble) if "ensemble" in agent else None

    def model_objective(batch: TensorDictBase) -> TensorDictBase:
        return model_loss(mix(batch)).update(batch.select("step_loss", "is_trained", "posterior"))

    def behaviour_objective(batch: TensorDictBase) -> TensorDictBase:
        results = TensorDict() if ensemble_loss is None else ensemble_loss(batch)
        for suffix, loss in behaviour_losses.items():
            results.update({name + suffix: value for name, value in loss(batch).items()})
        return results

    def move_slow_critics() -> None:
        for loss in behaviour_losses.values():
            loss.after_update()

    optimizers = {
        "model_optimizer": Optimizer({world: learner.model_lr}, eps=1e-8, max_grad_norm=1000),
        "behaviour_optimizer": Optimizer(behaviour_rates(cfg, agent), eps=1e-5, max_grad_norm=100),
    }
    update_model = run.accelerator.update(model_objective, optimizers["model_optimizer"])
    update_behaviours = run.accelerator.update(
        behaviour_objective, optimizers["behaviour_optimizer"], move_slow_critics
    )

    # Acting. Even a random step goes through an actor, which keeps the state up to date.
    actors = {
        x: run.accelerator.policy(DreamerActor(world, getattr(agent, x)))
        for x in ("task", "explorer")
        if x in agent
    }
    acting, at_random = actors["task"], True

    def choose_actor() -> None:
        nonlocal acting, at_random
        explores = cfg.behaviour != "greedy" and not 0 < cfg.explore.until <= run.frames
        is_warming_up = run.frames < cfg.replay.warmup_frames and "task" not in run.loaded
        acting = actors["explorer" if explores and "explorer" in actors else "task"]
        at_random = is_warming_up or (explores and cfg.behaviour == "random")

    def act(step: TensorDictBase) -> TensorDictBase:
        step = acting(step)
        return env.rand_action(step) if at_random else step

    # Replay, in which every step ends a window and carries that window's priority.
    state_keys = [("next", "recurrent_state")] if isinstance(world, TileWorldModel) else []
    buffer = cfg.replay.build(
        env,
        burn_in=cfg.replay.length - 1,
        unroll=1,
        batch_size=cfg.replay.batch_size,
        sampler=CuriousSampler(**cfg.replay.curiosity()),
        observation_keys=observation_keys(env),
        step_keys=["action", ("next", "reward"), *state_keys],
    )
    pace = Pace(cfg.replay.warmup_frames, cfg.frames_per_update)
    collector = LeanCollector(env, act, cfg.actor.steps_per_turn, cfg.total_frames)
    units = run.units(gamma=0)  # The critic has its own scale for returns.
    run.track(replay=buffer, **optimizers)
    if is_crafter := cfg.env.name == "crafter":
        run.track(achievements=(achievements := CrafterScore(env.achievement_names)))

    def assess(folder: Path) -> dict[str, Any]:
        if isinstance(world, DreamerWorldModel):
            save_open_loop(world, buffer, folder)
        return achievements.figures() if is_crafter else {}

    # The loop.
    with run.collecting(collector):
        choose_actor()
        for rollout in run.rollouts():
            units.update(rollout)
            buffer.extend(rollout)
            for optimizer in optimizers.values():
                optimizer.decay(ramp(1, learner.final_lr_factor, run.fraction_done))
            for _ in range(pace.updates_due(buffer.write_count, rollout.numel())):
                run.log(results := update_model(batch := buffer.sample()))
                buffer.visit_steps(batch, results["step_loss"], results["is_trained"])
                run.log(update_behaviours(results.select("posterior")))
                run.updates += 1
            if is_crafter:
                achievements.add(rollout)
            if cfg.env.name == "changing" and run.just_passed_every(cfg.report_every):
                run.log(new_object_error(cast(DreamerWorldModel, world)))
            choose_actor()
        return run.finish(assess)


if __name__ == "__main__":
    launch(__name__)
