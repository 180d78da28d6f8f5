"""Each public loss, bonus, transform and policy, with a batch to call it on."""

import functools

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.objectives import SoftUpdate

from tests.objectives import test_encoder_losses as encoder_losses
from tests.transforms import test_contract as bonuses
from trl_explore import modules as M
from trl_explore import objectives as O
from trl_explore import transforms as T
from trl_explore.envs import GymVectorEnv, Labyrinth, WindyGrid
from trl_explore.modules.actions import CategoricalHeads

SIZES = M.DreamerSizes(belief=16, units=8, layers=1, variables=2, classes=3, bins=7)


def maze():
    return Labyrinth(2, num_envs=3, max_steps=4)


def pendulum():
    return GymVectorEnv.from_id("Pendulum-v1", 3, max_steps=4)


def play(env, policy=None, steps=6):
    return env.rollout(steps, policy, break_when_any_done=False).detach()


def with_target(loss):
    SoftUpdate(loss, tau=0.5)
    return loss


class OnAnEnv(nn.Module):
    """For a transform that works on an env's steps, and not on batches."""

    def __init__(self, transform):
        super().__init__()
        self.transform = transform

    def forward(self, step):
        return self.transform._step(step, step["next"].copy())


def bonus(kind, steps=6):
    env, bonus = bonuses.attach(kind, update_stats=True)
    rollout = bonuses.play(env)[:, :steps]
    return bonus.clone(), rollout


def bonus_loss(kind):
    part, rollout = bonus(kind)
    return O.IntrinsicLoss(part, burn_in=2, rescore=True), rollout


def encoder_loss(kind):
    return encoder_losses.make(kind), encoder_losses.dimmers(4, 3)


def augmentation(kind, size):
    return kind(size), encoder_losses.dimmers(2, 2)


def recurrent_q():
    network = M.RecurrentQNetwork(M.FlatEncoder((4,)), 4, hidden_size=16)
    actor = M.RecurrentQActor(network, 0.5)
    return actor, play(maze().append_transform(T.AgentMemory(16)), actor)


def r2d2():
    actor, rollout = recurrent_q()
    return with_target(O.R2D2Loss(actor.network, burn_in=2, n_step=2)), rollout


def actor_critic():
    network = M.ActorCritic(M.FlatEncoder((4,)), CategoricalHeads(4), hidden_size=16)
    actor = M.PolicyActor(network)
    return actor, play(maze().append_transform(T.AgentMemory(16)), actor)


def advantages():
    actor, rollout = actor_critic()
    return O.StreamGAE(actor.network, [O.RewardStream()]), rollout


def ppo():
    gae, rollout = advantages()
    return O.MultiHeadPPOLoss(gae.network), gae(rollout)


def q_network():
    return M.QNetwork(M.FlatEncoder((4,)), 4)


def ddpg():
    env, encoder = pendulum(), M.FlatEncoder((3,))
    policy = M.DeterministicPolicy(encoder, env.action_spec_unbatched)
    return with_target(O.NStepDDPGLoss(policy, M.ActionCritic(encoder, 1))), play(env, steps=3)


def noisy_actor():
    policy = M.DeterministicPolicy(M.FlatEncoder((3,)), pendulum().action_spec_unbatched)
    return M.NoisyActor(policy, 0.1), play(pendulum())[:, 0]


def dreamer_model(env=maze, steps=6):
    return O.DreamerModelLoss(M.DreamerWorldModel.from_env(env(), SIZES)), play(env(), steps=steps)


def posterior(env):
    loss, batch = dreamer_model(env)
    loss(batch)
    return loss.world, batch.select("posterior")


def dreamer_behaviour(env, horizon=4):
    world, batch = posterior(env)
    for weight in world.reward_head.parameters():  # It begins at zero, and would pass no gradient.
        nn.init.normal_(weight, std=0.1)
    return O.DreamerBehaviourLoss(world, M.DreamerBehaviour(world), horizon=horizon), batch


def ensemble():
    world, batch = posterior(maze)
    return O.EnsembleLoss(M.LatentEnsemble(world, 2)), batch


def dreamer_actor():
    world = M.DreamerWorldModel.from_env(maze(), SIZES)
    steps = play(maze().append_transform(T.AgentMemory(SIZES.state)))
    return M.DreamerActor(world, M.DreamerBehaviour(world)), steps[:, 1]


def timed_model(kind=M.LatentODE):
    options = {"solver": "fixed", "steps": 2} if kind in (M.LatentODE, M.ODERNN) else {}
    model = kind.from_env(WindyGrid(num_envs=3), timer="learned", **options)
    return model, play(WindyGrid(num_envs=3).append_transform(T.LatentTracker(model)))


def timed_loss(kind):
    model, rollout = timed_model(kind)
    return O.TimedModelLoss(model), rollout


def tracker():
    model, rollout = timed_model()
    return OnAnEnv(T.LatentTracker(model)), rollout[:, 1]


def gap_chooser():
    model, rollout = timed_model()
    return M.GapChooser(model, WindyGrid().rules, lambda x: x[:, 0]), rollout[:, 1]


def planner(horizon=4):
    spec = pendulum().action_spec_unbatched
    model = M.LatentODE(3, spec, gaps=(1, 3), solver="fixed", steps=2)
    rules = M.Rules(reward=lambda seen, action, after, gap: after[:, 0])
    step = TensorDict(observation=torch.randn(2, 3), latent=torch.randn(2, 10), batch_size=[2])
    return M.ShootingPlanner(model, rules, spec, horizon=horizon, candidates=8, elites=2), step


def cpc_transform():
    loss = O.CPCLoss.from_env(maze(), hidden_size=16)
    transform = T.CPCTransform(loss.encoder, loss.predictor)
    rollout = play(maze().append_transform(transform))
    return transform.clone(), rollout


def memory():
    transform = T.AgentMemory(4)
    return OnAnEnv(transform), play(maze().append_transform(transform))[:, 1]


def squashed():
    return M.SquashedPolicy(M.FlatEncoder((3,)), pendulum().action_spec_unbatched, [8])


def maxinfo_sac():
    env = pendulum()
    critic = M.SoftCritic(M.FlatEncoder((3,)), env.action_spec_unbatched, [8])
    critic = TensorDictModule(critic, ["observation", "action"], ["state_action_value"])
    bonus = T.MaxInfoReward.from_env(env, hidden_size=8)
    loss = O.MaxInfoSACLoss(squashed().as_probabilistic(), critic, bonus, target_entropy=-1.0)
    loss.make_value_estimator(gamma=0.9)
    assert loss.target_entropy == -1  # TorchRL makes this buffer at its first use.
    return with_target(loss), play(env).reshape(-1)


def one_step(make):
    part, rollout = make()
    return part, rollout[:, 1]


def case(function, *arguments):
    return functools.partial(function, *arguments)


TIMED_MODELS = [M.LatentODE, M.ODERNN, M.VAERNN, M.DecayRNN, M.GapRNN, M.TimeBlindRNN]
# Each name begins with the class that it covers.
CASES = {
    **{kind.__name__: case(bonus, kind) for kind in bonuses.BONUSES},
    **{f"IntrinsicLoss of {kind.__name__}": case(bonus_loss, kind) for kind in bonuses.BONUSES},
    **{kind.__name__: case(encoder_loss, kind) for kind in encoder_losses.LOSSES},
    **{kind.__name__: case(one_step, case(timed_model, kind)) for kind in TIMED_MODELS},
    **{f"TimedModelLoss of {kind.__name__}": case(timed_loss, kind) for kind in TIMED_MODELS},
    "R2D2Loss": r2d2,
    "MultiHeadPPOLoss": ppo,
    "StreamGAE": advantages,
    "NStepDQNLoss": lambda: (with_target(O.NStepDQNLoss(q_network())), play(maze())),
    "NStepDDPGLoss": ddpg,
    "DreamerModelLoss": dreamer_model,
    "DreamerBehaviourLoss by REINFORCE": case(dreamer_behaviour, maze),
    "DreamerBehaviourLoss through the dynamics": case(dreamer_behaviour, pendulum),
    "EnsembleLoss": ensemble,
    "RandomShift": case(augmentation, T.RandomShift, 2),
    "RandomCrop": case(augmentation, T.RandomCrop, 30),
    "RandomIntensity": case(augmentation, T.RandomIntensity, 0.1),
    "RandomOverlay": case(augmentation, T.RandomOverlay, 0.5),
    "EmbeddingTransform": lambda: (T.EmbeddingTransform(nn.Linear(4, 3)), play(maze())),
    "CPCTransform": cpc_transform,
    "MixRewards": lambda: (T.MixRewards({"reward": 2}, clip=1), play(maze())),
    "NStepReturns": lambda: (T.NStepReturns(3, 0.9, ["reward"]), play(maze())),
    "MaxInfoSACLoss": maxinfo_sac,
    "SquashedActor": lambda: (M.SquashedActor(squashed()), play(pendulum())[:, 0]),
    "AgentMemory": memory,
    "EpisodeStarts": lambda: (OnAnEnv(T.EpisodeStarts()), play(maze())[:, 1]),
    "LatentTracker": tracker,
    "RecurrentQActor": case(one_step, recurrent_q),
    "PolicyActor": case(one_step, actor_critic),
    "QActor with epsilon": lambda: (M.QActor(q_network(), 0.5), play(maze())[:, 0]),
    "QActor with a temperature": lambda: (M.QActor(q_network(), temperature=1), play(maze())[:, 0]),
    "NoisyActor": noisy_actor,
    "DreamerActor": dreamer_actor,
    "ShootingPlanner": planner,
    "GapChooser": gap_chooser,
}
