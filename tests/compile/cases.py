"""Each public loss, bonus, transform and policy, with a batch to call it on."""

import functools

from torch import nn

from benchmarks import parts
from tests.objectives import test_encoder_losses as encoder_losses
from tests.objectives.test_tile_model import orchard
from tests.transforms import test_contract as bonuses
from trl_explore import modules as M
from trl_explore import objectives as O
from trl_explore import transforms as T
from trl_explore.envs import Labyrinth

SMALL = parts.Size(envs=3, steps=6, width=16, observation=(4,))


def maze():
    return Labyrinth(2, num_envs=3, max_steps=4)


def play(env, policy=None, steps=6):
    return env.rollout(steps, policy, break_when_any_done=False).detach()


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


def tracker():
    model, rollout = parts.timed_model(SMALL)
    return OnAnEnv(T.LatentTracker(model)), rollout[:, 1]


def boltzmann():
    return M.QActor(M.QNetwork(M.FlatEncoder((4,)), 4), temperature=1), play(maze())[:, 0]


def cpc_transform():
    loss = O.CPCLoss.from_env(maze(), hidden_size=16)
    transform = T.CPCTransform(loss.encoder, loss.predictor)
    rollout = play(maze().append_transform(transform))
    return transform.clone(), rollout


def memory():
    transform = T.AgentMemory(4)
    return OnAnEnv(transform), play(maze().append_transform(transform))[:, 1]


def dreams_of_tiles():
    loss, batch = orchard()
    loss(batch)
    behaviour = M.DreamerBehaviour(loss.world)
    dreams = O.DreamerBehaviourLoss(loss.world, behaviour, horizon=3, barrier_coeff=0.1)
    return dreams, batch.select("posterior")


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
    **{x.__name__: case(one_step, case(parts.timed_model, SMALL, x)) for x in TIMED_MODELS},
    **{
        f"TimedModelLoss of {x.__name__}": case(parts.timed_loss, SMALL, x)
        for x in TIMED_MODELS[1:]
    },
    **{name: case(make, SMALL) for name, make in parts.AGENTS_PARTS.items()},
    "DreamerBehaviourLoss through the dynamics": case(parts.dreamer_behaviour, SMALL, True),
    "DreamerBehaviourLoss on tiles": dreams_of_tiles,
    "QActor with a temperature": boltzmann,
    "RandomShift": case(augmentation, T.RandomShift, 2),
    "RandomCrop": case(augmentation, T.RandomCrop, 30),
    "RandomIntensity": case(augmentation, T.RandomIntensity, 0.1),
    "RandomOverlay": case(augmentation, T.RandomOverlay, 0.5),
    "EmbeddingTransform": lambda: (T.EmbeddingTransform(nn.Linear(4, 3)), play(maze())),
    "CPCTransform": cpc_transform,
    "MixRewards": lambda: (T.MixRewards({"reward": 2}, clip=1), play(maze())),
    "NStepReturns": lambda: (T.NStepReturns(3, 0.9, ["reward"]), play(maze())),
    "AgentMemory": memory,
    "EpisodeStarts": lambda: (OnAnEnv(T.EpisodeStarts()), play(maze())[:, 1]),
    "LatentTracker": tracker,
}
