import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

from tests.objectives.test_ppo import ACTIONS, nudge, played
from trl_explore.objectives import MultiHeadPPOLoss, RewardStream, SelfImitation, StreamGAE


def numbered(rollout, first):
    return rollout.clone().set("row", torch.arange(first, first + 4).view(4, 1).expand(4, 24))


def test_the_row_that_went_best_is_kept_until_its_decayed_rank_is_beaten():
    network, rollout = played()
    imitation, kept = SelfImitation(network, rows=1, chunk_steps=6, decay=0.5), []
    for turn in range(6):
        batch = imitation.extended(numbered(rollout, 4 * turn))
        kept.append(int(batch["row"][4, 0]))
        # Row 2 ranks 9, 4.5, 2.25, 1.125 and 0.56, against each rollout's last row, with 1.
        advantage = torch.tensor([-9.0, 0, 0, 1, 0]).view(5, 1).where(batch["row"] != 2, 3.0)
        imitation.keep_best(batch.set("advantage", advantage.unsqueeze(2)))
    assert kept == [0, 2, 2, 2, 2, 19]


def test_a_row_of_the_first_rollout_is_kept_once():
    network, rollout = played()
    imitation = SelfImitation(network, rows=2, chunk_steps=6)
    batch = imitation.extended(numbered(rollout, 0))
    imitation.keep_best(batch.set("advantage", torch.tensor([9.0, 1, 2, 1])[batch["row"], None]))
    assert imitation.extended(numbered(rollout, 4))["row"][4:, 0].tolist() == [0, 2]


@pytest.mark.parametrize("actions", ACTIONS)
@pytest.mark.parametrize("hidden_size", [0, 8])
def test_kept_rows_are_valued_by_the_present_network(actions, hidden_size):
    network, rollout = played(actions, hidden_size)
    imitation = SelfImitation(network, rows=2, chunk_steps=6)
    advantages = StreamGAE(network, [RewardStream()])
    imitation.keep_best(advantages(imitation.extended(rollout)))
    nudge(network)
    batch = advantages(imitation.extended(rollout))
    chunks = batch[4:].reshape(-1, 6)
    assert MultiHeadPPOLoss(network, clip_epsilon=1e-4)(chunks)["clip_fraction"] == 0
    assert_close(chunks["state_value"], network.value(network.unroll(chunks)).detach())
    assert (batch[:4].select(*rollout.keys(True, True)) == rollout).all()


def test_an_imitated_step_has_no_negative_advantage_and_no_part_in_the_kl():
    network, rollout = played(hidden_size=0)
    steps = StreamGAE(network, [RewardStream()])(rollout)[0, :4]
    steps["action_log_prob"] = steps["action_log_prob"] - torch.tensor([[0.0], [0], [0.1], [0.1]])
    flags = torch.tensor([[False], [False], [True], [True]])
    steps.update(TensorDict(advantage=torch.tensor([[1.0], [-1], [1], [-1]]), is_imitated=flags))
    terms = MultiHeadPPOLoss(network, reduction="none")(steps)
    assert terms["loss_objective"].tolist() == pytest.approx([-1, 1, -1.10517, 0], abs=1e-4)
    assert terms["kl_approx"] == pytest.approx(0, abs=1e-6)


def test_more_rows_than_a_rollout_has_are_refused():
    network, rollout = played()
    with pytest.raises(ValueError, match="Cannot keep 5 rows of a rollout that has 4"):
        SelfImitation(network, rows=5, chunk_steps=6).extended(rollout)
