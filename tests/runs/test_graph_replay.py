"""Replay inside the update's graph gives what the buffer's own methods give."""

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

from trl_explore.data import SequenceReplayBuffer
from trl_explore.envs import Labyrinth
from trl_explore.runs import Accelerator, GraphReplay, LeanCollector, Optimizer
from trl_explore.transforms import EpisodeStarts


def trained(steps, *, compile, **sizes):
    torch.manual_seed(0)
    network, buffer = torch.nn.Linear(4, 1), SequenceReplayBuffer(90, **sizes)

    def objective(batch):
        seen = batch["observation"] + 2 * batch["next", "observation"]
        errors = (network(seen) - batch["next", "done"].float()).square().mean((1, 2))
        weights = batch.get("priority_weight", torch.ones(batch.shape))[:, 0]
        return TensorDict(loss_error=(weights * errors).mean(), priority=errors)

    accelerator = Accelerator(torch.device("cpu"), compile=compile, backend="aot_eager")
    optimizer = Optimizer({network: 1e-2}, eps=1e-8)
    replay = GraphReplay(buffer, accelerator, objective, optimizer, batch_size=5)
    env = Labyrinth(3, 3, max_steps=7, seed=1).append_transform(EpisodeStarts())
    collector = LeanCollector(env, env.rand_action, steps, 300)  # The ring wraps three times.
    rollouts, results = list(collector), []
    for rollout in rollouts:
        results += [new := replay.extend(rollout), *(x["priority"] for x in replay.prioritize(new))]
        results += [x["priority"] for x in replay.updates(2 * bool(len(buffer)))]
    return replay, [*results, buffer[buffer.indices()].to_dict(), network.state_dict()]


@pytest.mark.parametrize(
    ("steps", "sizes"),
    [
        (4, {"unroll": 6, "burn_in": 2, "lookahead": 1}),
        (5, {"unroll": 1, "lookahead": 2, "alpha": 0.0}),
        (1, {"unroll": 4}),
    ],
)
def test_the_windows_priorities_and_weights_are_the_plain_ones(steps, sizes):
    (graphed, results), (plain, expected) = (trained(steps, compile=x, **sizes) for x in (1, 0))
    assert graphed.uses_the_graph and not plain.uses_the_graph
    assert_close(results, expected)
