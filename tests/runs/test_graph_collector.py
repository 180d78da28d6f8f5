"""A step in one graph gives the transitions of TorchRL's own loop."""

import pytest
import torch
from tensordict.nn import TensorDictModuleBase
from torch.testing import assert_close
from torchrl.envs import StepCounter

from trl_explore.envs import Catch, Labyrinth, MiniGrid, SocialRoom
from trl_explore.envs.notes import POSITION, start_notebook
from trl_explore.runs import Accelerator, LeanCollector
from trl_explore.runs.graph_collector import GraphCollector
from trl_explore.transforms import AgentMemory, EpisodicCountReward

DOORS = "MiniGrid-DoorKey-5x5-v0"
ENVS = {
    "labyrinth": lambda: Labyrinth(3, 4, max_steps=9, seed=1),
    "pixels": lambda: Labyrinth(3, 4, max_steps=9, seed=1, pixels=True),
    "catch": lambda: Catch(4, seed=1, backgrounds=3),
    "social": lambda: SocialRoom(4, max_steps=9, seed=1),
    "minigrid": lambda: MiniGrid(DOORS, 4, max_steps=9, seed=1, stagger=True),
    "noisy": lambda: MiniGrid(DOORS, 4, max_steps=9, seed=1, noise=0.1),
    "package": lambda: MiniGrid(DOORS, 4, max_steps=9, seed=1, backend="package"),
}


class Scripted(TensorDictModuleBase):
    """Its actions follow from its memory and the view, so that compiling leaves them alone."""

    def __init__(self, spec):
        super().__init__()
        self.in_keys = ["observation", "recurrent_state"]
        self.out_keys = ["action", ("next", "recurrent_state")]
        self.choices = torch.as_tensor(getattr(spec, "nvec", None) if spec.ndim else spec.n)

    def forward(self, step):
        seen = step["observation"].flatten(1).float().round().sum(1, keepdim=True)
        state = (7 * step["recurrent_state"] + seen + 1) % 1009
        action = (state.long() if self.choices.ndim else state.long()[:, 0]) % self.choices
        return step.set("action", action).set(("next", "recurrent_state"), state)


def collected(make, accelerator):
    env = make().append_transform(EpisodicCountReward()).append_transform(AgentMemory(1))
    policy = Scripted(env.action_spec_unbatched)
    if accelerator is None:
        collector = LeanCollector(env, lambda step: policy(step), 7, 84)
    else:
        collector = GraphCollector(env, policy, accelerator, 7, 84)
        accelerator.end_warm_up()
    notebook = start_notebook(env, [POSITION])
    return collector, [(rollout, notebook.take()) for rollout in collector]


@pytest.mark.parametrize("name", ENVS)
def test_the_transitions_and_positions_are_the_plain_collectors(name):
    accelerator = Accelerator(torch.device("cpu"), backend="aot_eager", warm_up=True)
    collector, rollouts = collected(ENVS[name], accelerator)
    is_traced = accelerator.compiler.name == "traced"
    assert collector.uses_the_graph == is_traced
    assert (accelerator.graphs, len(rollouts)) == (1 + is_traced, 3)
    for (rollout, notes), (plain, plain_notes) in zip(
        rollouts, collected(ENVS[name], None)[1], strict=True
    ):
        assert rollout.names == plain.names
        assert_close(rollout.to_dict(), plain.to_dict(), atol=0, rtol=2e-7)
        assert_close(notes, plain_notes)
    assert rollouts[1][0]["next", "done"].any()


def test_a_transform_that_is_not_ours_stays_out_of_the_graph():
    accelerator = Accelerator(torch.device("cpu"), backend="aot_eager", warm_up=True)
    collector, _ = collected(lambda: Labyrinth(3, 4).append_transform(StepCounter()), accelerator)
    assert not collector.uses_the_graph
