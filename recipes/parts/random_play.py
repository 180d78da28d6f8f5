"""Acting at random, and taking statistics from that."""

import functools
import math
from collections.abc import Callable, Iterator

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import EnvBase

from trl_explore.envs.user.actions import random_action, random_legal_action
from trl_explore.functional.nested import entry_at
from trl_explore.modules import ConvEncoder, JoinedEncoder
from trl_explore.transforms import NormalizedEncoder
from trl_explore.transforms.keys import action_mask_key


def random_policy(env: EnvBase) -> TensorDictModule:
    if (key := action_mask_key(env)) is not None:
        sample = functools.partial(random_legal_action, spec=env.action_spec_unbatched)
        return TensorDictModule(sample, in_keys=[key], out_keys=["action"])
    sample_any = functools.partial(random_action, env.action_spec)
    return TensorDictModule(sample_any, in_keys=[], out_keys=["action"])


def random_play(env: EnvBase) -> TensorDictBase:
    """Return enough steps to take the mean and spread of observations from."""
    return env.rollout(math.ceil(1024 / env.batch_size[0]), break_when_any_done=False)


def standardize_on_random_play(encoder: nn.Module, env: EnvBase) -> None:
    """Have each of our convolutional networks in ``encoder`` subtract its mean image."""
    if found := list(_convolutions(encoder, lambda x: x)):
        observations = random_play(env)["observation"]
        for network, read in found:
            network.standardize_on(read(observations))


def _convolutions(encoder: nn.Module, read: Callable) -> Iterator[tuple[ConvEncoder, Callable]]:
    """Yield each with the function that takes its images from the env's observations."""
    if isinstance(encoder := getattr(encoder, "trunk", encoder), ConvEncoder):
        yield encoder, read
    elif isinstance(encoder, NormalizedEncoder):
        yield from _convolutions(encoder.inner, lambda x: encoder.view(read(x)))
    elif isinstance(encoder, JoinedEncoder):
        for path, entry in zip(encoder.paths, encoder.entries, strict=True):
            yield from _convolutions(entry, lambda x, path=path: entry_at(read(x), path))
