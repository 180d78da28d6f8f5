import copy
import math

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close
from torchrl.objectives import SoftUpdate

from trl_explore.modules import FlatEncoder, RecurrentQNetwork
from trl_explore.objectives import R2D2Loss

ROWS, STEPS, GAMMA = 4, 14, 0.9


def make_batch():
    """Random windows. Row 0 terminates, row 1 is truncated, row 2 does both, row 3 goes on."""
    terminated, truncated = torch.zeros(2, ROWS, STEPS, 1, dtype=torch.bool)
    terminated[0, [2, 8]] = truncated[1, [1, 7, 9]] = True
    terminated[2, 6] = truncated[2, [6, 11]] = True
    done = terminated | truncated
    observations = torch.randn(ROWS, STEPS + 1, 3)
    after = {
        "observation": torch.where(done, torch.randn(ROWS, STEPS, 3), observations[:, 1:]),
        "reward": 3 * torch.randn(ROWS, STEPS, 1),
        "done": done,
        "terminated": terminated,
    }
    return TensorDict(
        observation=observations[:, :-1].clone(),
        action=torch.randint(2, (ROWS, STEPS)),
        recurrent_state=torch.randn(ROWS, STEPS, 6),
        prev_action=torch.eye(2)[torch.randint(2, (ROWS, STEPS))],
        prev_reward=torch.randn(ROWS, STEPS, 1),
        priority_weight=torch.rand(ROWS, 1).repeat(1, STEPS),
        next=after,
        batch_size=[ROWS, STEPS],
    )


def make_loss(**options):
    """Return a loss whose two networks differ, and a plain copy of its target network."""
    network = RecurrentQNetwork(FlatEncoder((3,)), 2, input_size=5, hidden_size=6, head_size=7)
    with torch.no_grad():
        for weight in network.parameters():
            weight *= 3
        target = copy.deepcopy(network)
        loss = R2D2Loss(network, **{"gamma": GAMMA, "n_step": 3, **options})
        SoftUpdate(loss, tau=0.1)
        for weight in network.parameters():
            weight += 0.3 * torch.randn_like(weight)
    return loss, target


def squash(x):
    return math.copysign(math.sqrt(abs(x) + 1) - 1, x) + 0.001 * x


def unsquash(y):
    low, high = -1e6, 1e6
    for _ in range(80):
        middle = (low + high) / 2
        low, high = (middle, high) if squash(middle) < y else (low, middle)
    return low


def replay_row(network, row, zero_state):
    """Return the Q-values at each step's observation, and at its true next observation."""
    state = row["recurrent_state"][0] * (not zero_state)
    action, reward, now, after = row["prev_action"][0], row["prev_reward"][0], [], []
    for step in row:
        state = network.gru(network.embed(step["observation"], action, reward), state)
        action, reward = torch.eye(2)[step["action"]], step["next", "reward"]
        later = network.gru(network.embed(step["next", "observation"], action, reward), state)
        now.append(network.q_values(state).tolist())
        after.append(network.q_values(later).tolist())
        if step["next", "done"]:
            state, action, reward = 0 * state, 0 * action, 0 * reward
    return now, after


def reference_errors(loss, target, row):
    now, after = replay_row(loss.network, row, loss.start_state == "initial")
    _, target_after = replay_row(target, row, loss.start_state == "initial")
    errors = []
    for t in range(loss.burn_in, STEPS - loss.n_step + 1):
        total = 0.0
        for k in range(loss.n_step):
            total += GAMMA**k * row["next", "reward"][t + k].item()
            if row["next", "done"][t + k]:
                break
        if not row["next", "terminated"][t + k]:
            value = target_after[t + k][after[t + k].index(max(after[t + k]))]
            total += GAMMA ** (k + 1) * (unsquash(value) if loss.rescale else value)
        errors.append((squash(total) if loss.rescale else total) - now[t][row["action"][t]])
    return torch.tensor(errors)


def assert_matches_reference(**options):
    (loss, target), batch = make_loss(**options), make_batch()
    errors = torch.stack([reference_errors(loss, target, row) for row in batch])
    expected = (batch["priority_weight"][:, 0] * errors.square().sum(1)).mean()
    assert_close(loss(batch)["loss_q"], expected, rtol=1e-4, atol=1e-4)
    priority = 0.9 * errors.abs().amax(1) + 0.1 * errors.abs().mean(1)
    assert_close(batch["td_error"], priority[:, None].expand(-1, STEPS), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("burn_in", [0, 4])
@pytest.mark.parametrize("start_state", ["stored", "initial"])
@pytest.mark.parametrize("n_step", [1, 5])
@pytest.mark.parametrize("max_truncations", [None, 3])
def test_it_matches_a_scalar_reference(burn_in, start_state, n_step, max_truncations):
    assert_matches_reference(
        burn_in=burn_in, start_state=start_state, n_step=n_step, max_truncations=max_truncations
    )


def test_it_matches_the_reference_without_rescaling():
    assert_matches_reference(rescale=False)


def test_more_truncations_than_promised_are_an_error():
    with pytest.raises(RuntimeError, match="max_truncations"):
        make_loss(max_truncations=2)[0](make_batch())


def test_skipping_such_windows_leaves_the_others_exact():
    loss, _ = make_loss(reduction="none")
    exact = loss(batch := make_batch())["loss_q"]
    loss.max_truncations, loss.skip_excess = 2, True
    skipping = loss(batch)["loss_q"]
    skipped = skipping == 0
    assert skipped.any() and not skipped.all() and not batch["td_error"][skipped].any()
    torch.testing.assert_close(skipping[~skipped], exact[~skipped])


def test_no_gradient_reaches_the_burn_in_or_the_target():
    batch = make_batch()
    leaves = [batch[key].requires_grad_() for key in ("observation", ("next", "observation"))]
    make_loss(burn_in=4)[0](batch)["loss_q"].backward()
    assert not leaves[0].grad[:, :4].any() and leaves[0].grad[:, 4].any()
    assert leaves[1].grad is None or not leaves[1].grad.any()


@pytest.mark.parametrize(("terminated", "error"), [(False, 0.0), (True, squash(10) - squash(1))])
def test_under_a_time_limit_the_fixed_point_is_ten_and_termination_wins(terminated, error):
    network = RecurrentQNetwork(FlatEncoder((3,)), 2, hidden_size=6)
    with torch.no_grad():
        for weight in network.parameters():
            weight.zero_()
        network.value[-1].bias.fill_(squash(10))
    loss = R2D2Loss(network, gamma=0.9, n_step=3, priority_max_weight=1.0)
    SoftUpdate(loss, tau=0.1)
    batch = make_batch()
    limit = (torch.arange(STEPS) % 5 == 4).view(1, -1, 1).expand(ROWS, -1, 1)
    batch["next"].update(
        {"reward": torch.ones(ROWS, STEPS, 1), "done": limit, "terminated": limit & terminated}
    )
    loss(batch)
    assert_close(batch["td_error"], torch.full((ROWS, STEPS), error), atol=1e-4, rtol=0)


@pytest.mark.parametrize("max_truncations", [None, 3])
def test_garbage_in_padding_changes_no_loss_gradient_or_priority(max_truncations):
    loss, _ = make_loss(burn_in=4, max_truncations=max_truncations)
    real = torch.ones(ROWS, STEPS, dtype=torch.bool)
    real[0, :4] = real[1, :6] = real[3, 9:] = False
    clean = make_batch().set(("collector", "mask"), real)
    dirty = clean.clone()
    for key, value in dirty.exclude("collector").items(True, True):
        value[~real] = torch.nan if value.is_floating_point() else 99 if key == "action" else True
    results = []
    for batch in (clean, dirty):
        value = loss(batch)["loss_q"]
        results.append(
            (value, batch["td_error"], torch.autograd.grad(value, loss.network.parameters()))
        )
    assert_close(*results)


def test_a_row_padded_at_its_end_scores_as_the_shorter_row():
    loss, batch = make_loss(n_step=1)[0], make_batch()
    padded = batch.clone().set(("collector", "mask"), (torch.arange(STEPS) < 9).expand(ROWS, -1))
    assert_close(loss(padded)["loss_q"], loss(batch[:, :9])["loss_q"])


def test_one_hot_actions_and_other_keys_give_the_same_loss():
    loss, batch = make_loss()[0], make_batch()
    expected = loss(batch)["loss_q"]
    batch["agent", "move"] = torch.nn.functional.one_hot(batch.pop("action"), 2)
    batch.rename_key_(("next", "reward"), ("next", "total"))
    loss.set_keys(action=("agent", "move"), reward="total")
    assert_close(loss(batch)["loss_q"], expected)


def test_the_target_follows_by_polyak_averaging():
    loss, _ = make_loss()
    updater, key = SoftUpdate(loss, tau=0.25), ("gru", "weight_hh")
    before = loss.target_network_params[key].clone()
    with torch.no_grad():
        loss.network.gru.weight_hh += 1
    updater.step()
    assert_close(loss.target_network_params[key].data, before + 0.25)


def test_it_compiles_as_one_graph_with_the_same_gradients():
    loss, _ = make_loss(burn_in=4, max_truncations=3)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch in (make_batch(), make_batch()):
            values = [function(batch.clone())["loss_q"] for function in (compiled, loss)]
            assert_close(*values)
            assert_close(*(torch.autograd.grad(v, loss.network.parameters()) for v in values))


def test_a_missing_state_or_a_short_window_is_an_error():
    loss, _ = make_loss(burn_in=4)
    with pytest.raises(KeyError, match="recurrent_state"):
        loss(make_batch().exclude("recurrent_state"))
    with pytest.raises(ValueError, match=r"burn_in \+ n_step = 7, got \[4, 6\]"):
        loss(make_batch()[:, :6])


def test_a_slice_that_is_marked_as_beginning_keeps_its_stored_state():
    loss, batch = make_loss()[0], make_batch()
    expected = loss(batch)["loss_q"]
    batch["is_init"] = (torch.arange(STEPS) == 0).expand(ROWS, -1)
    assert_close(loss(batch)["loss_q"], expected)


def test_the_network_can_read_another_reward_than_it_is_trained_on():
    batch, (loss, _) = make_batch(), make_loss()
    plain, batch["next", "other"] = loss(batch), batch["next", "reward"] + 1
    loss.set_keys(reward="other", input_reward="reward")
    apart = loss(batch)
    assert apart["q_value"] == plain["q_value"] and apart["loss_q"] != plain["loss_q"]
    assert {("next", "other"), ("next", "reward")} <= set(loss.in_keys)
