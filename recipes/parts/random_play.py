"""Acting at random, and taking statistics from that."""

import math

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import EnvBase

from trl_explore.modules import ConvEncoder


def random_policy(env: EnvBase) -> TensorDictModule:
    return TensorDictModule(env.action_spec.rand, in_keys=[], out_keys=["action"])


def random_play(env: EnvBase) -> TensorDictBase:
    """Return enough steps to take the mean and spread of observations from."""
    return env.rollout(math.ceil(1024 / env.batch_size[0]), break_when_any_done=False)


def standardize_on_random_play(encoder: nn.Module, env: EnvBase) -> None:
    encoder = getattr(encoder, "trunk", encoder)
    if isinstance(encoder, ConvEncoder):
        encoder.standardize_on(random_play(env)["observation"])
