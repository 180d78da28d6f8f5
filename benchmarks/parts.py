"""Each public loss, bonus and policy at a chosen size, with a batch of random steps for it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.data import Bounded, Categorical, Composite, MultiCategorical, TensorSpec
from torchrl.envs import EnvBase
from torchrl.objectives import SoftUpdate

from trl_explore import modules, objectives, transforms
from trl_explore.envs import SocialRoom, WindyGrid
from trl_explore.envs.batched import BatchedEnv
from trl_explore.transforms.bonuses import BONUSES
from trl_explore.transforms.bonuses.inspection import arguments_of, dry_run

Part = tuple[Any, TensorDictBase]  # A module, and its batch.


@dataclass(frozen=True)
class Size:
    """A loss gets ``[envs, steps]`` transitions, and a policy gets one step of each env.

    An ``observation`` with three dimensions is an image of bytes.
    """

    envs: int = 32
    steps: int = 32
    width: int = 128
    observation: tuple[int, ...] = (64,)
    device: str = "cpu"

    def env(self, *, continuous: bool = False) -> EnvBase:
        """Return an env of random observations, with four actions or four torques."""
        return _Noise(self, continuous)

    def encoder(self) -> nn.Module:
        spec = self.env().observation_spec_unbatched["observation"]
        return modules.default_encoder(spec, self.width).to(self.device)

    def play(self, env: EnvBase, policy: nn.Module | None = None) -> TensorDictBase:
        policy = None if policy is None else policy.to(self.device)
        return env.rollout(self.steps, policy, break_when_any_done=False).detach()


class _Noise(BatchedEnv):
    def __init__(self, size: Size, continuous: bool, seen: TensorSpec | None = None) -> None:
        high, dtype = (255, torch.uint8) if len(size.observation) == 3 else (1, torch.float32)
        actions = Bounded(-1.0, 1.0, (4,)) if continuous else Categorical(4)
        seen = Bounded(0, high, size.observation, dtype=dtype) if seen is None else seen
        super().__init__(size.envs, seen, actions, size.device)
        self.max_steps = max(2, size.steps * 2 // 3)
        self._age = torch.zeros(size.envs, dtype=torch.long, device=size.device)

    def _restart(self, rows: Tensor) -> dict[str, Tensor]:
        self._age[rows] = 0
        return {"observation": self.observation_spec["observation"].rand()}

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        self._age += 1
        reward, luck = torch.rand(2, self.num_envs, device=self.device)
        seen = self.observation_spec["observation"].rand()
        return self._transition(seen, reward, luck < 0.02, self._age >= (self.max_steps or 0))


def _with_target(loss: Any) -> nn.Module:
    SoftUpdate(loss, tau=0.5)
    return loss


def _last_step(make: Callable[[Size], Part], size: Size) -> Part:
    part, rollout = make(size)
    return part, rollout[:, -1]


def bonus(kind: type[transforms.IntrinsicReward], size: Size) -> Part:
    """Scoring a batch, with the loss of any networks that the bonus trains."""
    env, options = size.env(), dict[str, Any]()
    if issubclass(kind, transforms.SocialInfluenceReward):  # It needs a peer.
        env, options = SocialRoom(num_envs=size.envs, device=size.device), {"logits_key": None}
    if "hidden_size" in arguments_of(kind):
        options["hidden_size"] = size.width
    made = kind.from_env(env, **options).to(size.device)
    made.loss_keys = dry_run(made, env)
    rollout = size.play(env.append_transform(made))
    return objectives.IntrinsicLoss(made.clone(), rescore=True), rollout


def encoder_loss(kind: Any, size: Size) -> Part:
    """On images. Without a size for those, it gets a few steps of small ones."""
    if len(size.observation) != 3:
        size = replace(size, observation=(1, 84, 84), steps=min(size.steps, 4))
    return kind.from_env(size.env(), size.encoder()), size.play(size.env())


def _recurrent_q(size: Size) -> Part:
    network = modules.RecurrentQNetwork(size.encoder(), 4, hidden_size=size.width)
    env = size.env().append_transform(transforms.AgentMemory(size.width))
    return (actor := modules.RecurrentQActor(network, 0.5)), size.play(env, actor)


def _r2d2(size: Size) -> Part:
    actor, rollout = _recurrent_q(size)
    loss = objectives.R2D2Loss(actor.network, burn_in=size.steps // 3, n_step=2)
    return _with_target(loss), rollout


def _actor_critic(size: Size) -> Part:
    heads = modules.heads_for(size.env().action_spec_unbatched)
    actor = modules.PolicyActor(modules.ActorCritic(size.encoder(), heads, hidden_size=size.width))
    return actor, size.play(size.env().append_transform(transforms.AgentMemory(size.width)), actor)


def _advantages(size: Size) -> Part:
    actor, rollout = _actor_critic(size)
    return objectives.StreamGAE(actor.network, [objectives.RewardStream()]), rollout


def _ppo(size: Size) -> Part:
    advantages, rollout = _advantages(size)
    return objectives.MultiHeadPPOLoss(advantages.network), advantages(rollout)


def _q_actor(size: Size) -> Part:
    network = modules.QNetwork(size.encoder(), 4, [size.width])
    return modules.QActor(network, 0.5), size.play(size.env())


def _dqn(size: Size) -> Part:
    actor, rollout = _q_actor(size)
    return _with_target(objectives.NStepDQNLoss(actor.network)), rollout


def _noisy_actor(size: Size) -> Part:
    env = size.env(continuous=True)
    policy = modules.DeterministicPolicy(size.encoder(), env.action_spec_unbatched)
    return modules.NoisyActor(policy, 0.1), size.play(env)


def _ddpg(size: Size) -> Part:
    actor, rollout = _noisy_actor(size)
    critic = modules.ActionCritic(size.encoder(), 4).to(size.device)
    return _with_target(objectives.NStepDDPGLoss(actor.policy.to(size.device), critic)), rollout


def _squashed_actor(size: Size) -> Part:
    env = size.env(continuous=True)
    policy = modules.SquashedPolicy(size.encoder(), env.action_spec_unbatched, [size.width])
    return modules.SquashedActor(policy), size.play(env)


def _maxinfo_sac(size: Size) -> Part:
    (actor, rollout), env = _squashed_actor(size), size.env(continuous=True)
    critic = modules.SoftCritic(size.encoder(), env.action_spec_unbatched, [size.width])
    loss = objectives.MaxInfoSACLoss(
        actor.policy.to(size.device).as_probabilistic(),
        TensorDictModule(critic.to(size.device), ["observation", "action"], ["state_action_value"]),
        transforms.MaxInfoReward.from_env(env, hidden_size=size.width),
        target_entropy=-1.0,
    )
    loss.make_value_estimator(gamma=0.9)
    _ = loss.target_entropy  # TorchRL makes this buffer at its first use.
    return _with_target(loss), rollout.reshape(-1)


def dreamer_model(size: Size, continuous: bool = False) -> Part:
    env, width = size.env(continuous=continuous), size.width
    latents = max(2, width // 16)
    sizes = modules.DreamerSizes(belief=width, units=width, variables=latents, classes=latents)
    world = modules.DreamerWorldModel.from_env(env, sizes).to(size.device)
    for weight in world.reward_head.parameters():  # It begins at zero, and would pass no gradient.
        nn.init.normal_(weight, std=0.1)
    return objectives.DreamerModelLoss(world), size.play(env)


def _tile_model(size: Size) -> Part:
    """On a map of Craftax's size, whatever the size of the observation."""
    tiles = Bounded(0, 4, (7, 9, 2), dtype=torch.uint8)
    env = _Noise(size, False, Composite(map=tiles, status=MultiCategorical([10] * 4)))
    world = modules.TileWorldModel.from_env(env, modules.DreamerSizes(units=size.width))
    actor = modules.DreamerActor(world, modules.DreamerBehaviour(world))
    steps = size.play(env.append_transform(transforms.AgentMemory(world.state_size)), actor)
    return objectives.TileModelLoss(world), steps


def _on_latents(make: Callable[[Any], nn.Module], size: Size, continuous: bool = False) -> Part:
    loss, batch = dreamer_model(size, continuous)
    loss(batch)
    return make(loss.world), batch.select("posterior").detach()


def dreamer_behaviour(size: Size, continuous: bool = False) -> Part:
    def make(world: Any) -> nn.Module:
        behaviour, horizon = modules.DreamerBehaviour(world), min(15, size.steps)
        return objectives.DreamerBehaviourLoss(world, behaviour, horizon=horizon)

    return _on_latents(make, size, continuous)


def _ensemble(size: Size) -> Part:
    return _on_latents(lambda x: objectives.EnsembleLoss(modules.LatentEnsemble(x, 2)), size)


def _dreamer_actor(size: Size) -> Part:
    world = dreamer_model(size)[0].world
    steps = size.play(size.env().append_transform(transforms.AgentMemory(world.state_size)))
    return modules.DreamerActor(world, modules.DreamerBehaviour(world)), steps


def timed_model(size: Size, kind: Any = modules.LatentODE) -> Part:
    """On the windy grid, whose steps take uneven times."""
    env = WindyGrid(num_envs=size.envs, device=size.device)
    is_solved = kind in (modules.LatentODE, modules.ODERNN)
    options = {"solver": "fixed", "steps": 2} if is_solved else {}
    model = kind.from_env(env, timer="learned", **options).to(size.device)
    return model, size.play(env.append_transform(transforms.LatentTracker(model)))


def timed_loss(size: Size, kind: Any = modules.LatentODE) -> Part:
    model, rollout = timed_model(size, kind)
    return objectives.TimedModelLoss(model), rollout


def _gap_chooser(size: Size) -> Part:
    model, rollout = timed_model(size)
    return modules.GapChooser(
        model, WindyGrid(device=size.device).rules, lambda x: x[:, 0]
    ), rollout


def planner(size: Size) -> Part:
    """It looks ``steps`` ahead, with ``width`` candidates."""
    spec, seen = size.env(continuous=True).action_spec_unbatched, size.observation[-1]
    model = modules.LatentODE(seen, spec, gaps=(1, 3), solver="fixed", steps=2)
    rules = modules.Rules(reward=lambda seen, action, after, gap: after[:, 0])
    step = {"observation": torch.randn(size.envs, seen), "latent": torch.randn(size.envs, 10)}
    search: Any = {
        "horizon": size.steps,
        "candidates": size.width,
        "elites": max(2, size.width // 8),
    }
    part = modules.ShootingPlanner(model, rules, spec, **search)
    return part, TensorDict(step, [size.envs]).to(size.device)


_ENCODER_LOSSES = ("CPCLoss", "CURLLoss", "IICLoss", "InverseDynamicsLoss", "STDIMLoss", "WMSELoss")
_POLICIES = {
    "RecurrentQActor": _recurrent_q,
    "PolicyActor": _actor_critic,
    "QActor": _q_actor,
    "NoisyActor": _noisy_actor,
    "SquashedActor": _squashed_actor,
    "DreamerActor": _dreamer_actor,
    "GapChooser": _gap_chooser,
}
AGENTS_PARTS: dict[str, Callable[[Size], Part]] = {
    "R2D2Loss": _r2d2,
    "MultiHeadPPOLoss": _ppo,
    "StreamGAE": _advantages,
    "NStepDQNLoss": _dqn,
    "NStepDDPGLoss": _ddpg,
    "MaxInfoSACLoss": _maxinfo_sac,
    "DreamerModelLoss": dreamer_model,
    "TileModelLoss": _tile_model,
    "DreamerBehaviourLoss": dreamer_behaviour,
    "EnsembleLoss": _ensemble,
    "TimedModelLoss": timed_loss,
    "ShootingPlanner": planner,
    **{name: functools.partial(_last_step, make) for name, make in _POLICIES.items()},
}
PARTS: dict[str, Callable[[Size], Part]] = {
    **{name: functools.partial(bonus, kind) for name, kind in BONUSES.items()},
    **{kind.__name__: functools.partial(bonus, kind) for kind in BONUSES.values()},
    **{x: functools.partial(encoder_loss, getattr(objectives, x)) for x in _ENCODER_LOSSES},
    **AGENTS_PARTS,
}
