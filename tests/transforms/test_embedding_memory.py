"""ETD, DEIR, NGU and RE3 against plain loops over each episode."""

import math

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

from trl_explore.functional.distances import (
    Ring,
    distance_ratios,
    quasimetric,
    squared_distances,
    temporal_distances,
)
from trl_explore.modules._kernels import nearest
from trl_explore.objectives import IntrinsicLoss
from trl_explore.testing.contract import NoiseEnv
from trl_explore.transforms import DEIRReward, ETDReward, NGUReward, RE3Reward
from trl_explore.transforms.bonuses.memories import EmbeddingMemory

RAW = ("next", "intrinsic_reward_raw")


@pytest.mark.parametrize("size", [1, 3, 200])
@pytest.mark.parametrize("cuts", [[150], [1] * 30, [2, 70, 5, 73]])
def test_the_memory_finds_what_a_list_does_however_the_steps_are_cut(size, cuts):
    entries, queries = torch.randn(2, 3, sum(cuts), 4)
    starts, ring = torch.rand(3, sum(cuts)) < 0.04, EmbeddingMemory(size, 4)
    memory = {name: x.expand(3, *x.shape).clone() for name, x in ring.initial(entries).items()}
    parts = zip(*(x.split(cuts, 1) for x in (entries, queries, starts)), strict=True)
    found = torch.cat([ring.nearest(*part, memory, count=2) for part in parts], 1)
    for row in range(3):
        kept = []
        for t in range(sum(cuts)):
            kept = [*([] if starts[row, t] else kept), entries[row, t]][-size:]
            apart = sorted(float((x - queries[row, t]).square().sum()) for x in kept)
            assert found[row, t].tolist() == pytest.approx([*apart, math.inf][:2], rel=1e-4)


def played(kind, **options):
    """Return a bonus, and each of one env's steps with its episode up to there."""
    bonus = kind.from_env(env := NoiseEnv(), embedding_size=8, update_stats=False, **options)
    bonus.requires_grad_(False)
    row = env.append_transform(bonus).rollout(30, break_when_any_done=False)[0]
    begins = [0, *(row["next", "done"].flatten().nonzero().flatten() + 1).tolist()]
    assert 1 < len(begins) < 15
    return bonus, row, [row[max(x for x in begins if x <= t) : t + 1] for t in range(30)]


def test_etd_is_the_least_temporal_distance_from_any_earlier_observation():
    bonus, _, episodes = played(ETDReward)
    for steps in episodes:
        x, y = (
            bonus.head(bonus.encoder(o))
            for o in (steps["observation"], steps["next", "observation"])
        )
        apart = [max(0, (z - y[-1])[:4].max()) + (z - y[-1])[4:].norm() for z in x]
        assert_close(steps[RAW][-1, 0], min(apart), atol=1e-5, rtol=1e-4)


def test_etds_origins_are_a_geometric_number_of_steps_back_even_across_rollouts():
    bonus = ETDReward.from_env(NoiseEnv(), discount=0.9, memory_size=64)
    seen = torch.rand(200, 121, 4)
    seen[..., 0] = torch.arange(121)
    after = {"observation": seen[:, 1:], "done": torch.zeros(200, 120, 1, dtype=torch.bool)}
    steps = TensorDict({"observation": seen[:, :-1], "next": after}, [200, 120])
    parts = [bonus.follow(part.clone()) for part in steps.split(8, 1)]
    origins = torch.cat(parts, 1)["next", "intrinsic_reward_etd_origin0"]
    gaps = (seen[:, 1:, 0] - origins[..., 0]).long()
    assert origins.equal(seen[torch.arange(200)[:, None], origins[..., 0].long()])
    assert gaps[:, 0].eq(1).all() and (gaps.min(), gaps.max()) == (1, 64)
    shares = gaps[:, 64:].flatten().bincount()[1:] / gaps[:, 64:].numel()
    assert_close(shares, 0.1 * 0.9 ** torch.arange(64.0), atol=0.008, rtol=0)


def test_etds_loss_is_a_symmetric_info_nce():
    bonus, row, _ = played(ETDReward)
    start, end = (
        bonus.encoder(row["next", x]) for x in ("intrinsic_reward_etd_origin0", "observation")
    )
    gaps = bonus.head(start)[:, None] - bonus.head(end)[None]
    apart = gaps[..., :4].relu().amax(2) + (gaps[..., 4:].square().sum(2) + 1e-8).sqrt()
    logits, own = bonus.potential(end).T - apart, torch.arange(30)
    expected = sum(torch.nn.functional.cross_entropy(x, own) for x in (logits, logits.T)) / 2
    assert_close(IntrinsicLoss(bonus)(row[None])["loss_etd"], expected)


def test_deir_divides_each_squared_distance_by_that_between_the_paths():
    bonus, _, episodes = played(DEIRReward)
    for steps in episodes:
        seen, states = bonus.encoder(steps["observation"]), [torch.zeros(8)]
        for embedding in seen:
            states.append(bonus.gru(embedding, states[-1]))
        new = bonus.encoder(steps["next", "observation"])[-1]
        ratios = [
            (e - new).square().sum() / ((h - states[-1]).norm() + 1e-6)
            for e, h in zip(seen, states, strict=False)
        ]
        assert_close(steps[RAW][-1, 0], min(ratios), atol=1e-4, rtol=1e-3)


def squared_gaps(bonus, steps):
    new = bonus.encoder(steps["next", "observation"])[-1]
    return (bonus.encoder(steps["observation"]) - new).square().sum(1).sort().values


@pytest.mark.parametrize("most", [1, 5])
def test_ngu_is_a_kernel_count_times_a_clipped_error(most):
    bonus, row, episodes = played(NGUReward, neighbours=3, max_modulation=most)
    assert (bonus.distillation is None) == (most == 1)
    for steps in episodes:
        kernel = 1e-4 / ((squared_gaps(bonus, steps)[:3] - 0.008).relu() + 1e-4)
        factor = steps["next", bonus.factor_key][-1, 0]
        assert_close(factor, 1 / (kernel.sum().sqrt() + 1e-3), atol=0, rtol=5e-3)
    lifelong, bonus.update_stats = torch.ones(30), True
    if most > 1:
        scored = bonus(row[None].clone())[0]
        error = torch.sub(*bonus.distillation(row["next", "observation"])).square().mean(1)
        lifelong, row = (1 + (error - error.mean()) / error.std(correction=0)).clamp(1, 5), scored
    assert_close(row[RAW][:, 0], lifelong * row["next", bonus.factor_key][:, 0])


@pytest.mark.parametrize("across", [True, False])
def test_re3_is_the_log_of_the_mean_distance_to_the_nearest(across):
    bonus, row, episodes = played(RE3Reward, across_episodes=across)
    for t, steps in enumerate(episodes):
        nearest = squared_gaps(bonus, row[: t + 1] if across else steps)[:5].sqrt()
        assert_close(steps[RAW][-1, 0], nearest.mean().log1p())


def test_a_step_spent_on_a_reset_is_no_neighbour_of_re3s():
    bonus = RE3Reward.from_env(NoiseEnv(), neighbours=2)
    seen, valid = torch.rand(1, 4, 4), torch.tensor([[True, False, True]])
    found = bonus.remember([seen[:, :3], seen[:, 1:]], None, valid, bonus._fresh_memory(1))
    embedded = bonus.encoder(seen[0])
    assert_close(found[0, 2], (embedded[[0, 2]] - embedded[3]).norm(dim=1).mean().log1p())


def circling(steps):
    """Return steps that go round and round the same 16 observations."""
    seen = torch.rand(3, 16, 4).repeat(1, 20, 1)[:, : steps + 1]
    after = {"observation": seen[:, 1:], "done": torch.zeros(3, steps, 1, dtype=torch.bool)}
    action = NoiseEnv().action_spec_unbatched.zero((3, steps))
    return TensorDict({"observation": seen[:, :-1], "action": action, "next": after}, [3, steps])


@torch.no_grad()
def drift(bonus):
    for weight in bonus.encoder.parameters():
        weight += 0.3 * torch.randn_like(weight)


@pytest.mark.parametrize("kind", [ETDReward, DEIRReward])
@pytest.mark.parametrize("refresh", [0, 8])
def test_a_revisit_earns_nothing_though_the_encoder_has_learned_since(kind, refresh):
    bonus, steps = kind.from_env(NoiseEnv(), refresh=refresh), circling(72)
    bonus.follow(steps[:, :64].clone())
    drift(bonus)
    raw = bonus.follow(steps[:, 64:].clone())[RAW]
    assert raw.max() < 1e-4 if refresh else raw.min() > 0.01


@pytest.mark.parametrize("kind", [ETDReward, DEIRReward, NGUReward])
@pytest.mark.parametrize("size", [50, 1024])
def test_single_steps_bring_the_whole_memory_up_to_date_in_turn(kind, size):
    bonus, steps = kind.from_env(NoiseEnv(), memory_size=size), circling(100)
    bonus.follow(steps[:, :70].clone())
    drift(bonus)
    for step in steps[:, 70:].split(1, 1):
        bonus.follow(step.clone())
    used = min(size, 100)
    fresh = getattr(bonus, "head", lambda x: x)(
        bonus.encoder(bonus.carried.tensors["seen0"][:, :used])
    )
    assert_close(bonus.carried.tensors["embeddings"][:, :used, :64], fresh, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("metric", [squared_distances, temporal_distances, distance_ratios])
@pytest.mark.parametrize("count", [1, 10])
def test_the_fused_search_finds_what_the_plain_one_does(metric, count):
    queries, entries = torch.randn(3, 21, 6), torch.randn(3, 58, 6)
    ring = Ring.at(torch.tensor([0, 20, 90]), torch.rand(3, 21) < 0.05, size=37)
    given = (queries, entries, torch.cat([ring.slot_times(37), ring.now], 1), ring, count, metric)
    if not nearest.serves(entries, metric):
        pytest.skip("There is no C++ compiler.")
    assert_close(nearest.in_cpp(*given), nearest.in_torch(*given), atol=1e-5, rtol=1e-4)


def test_the_quasimetrics_gradient_is_that_of_its_formula():
    start, end = torch.randn(2, 2, 5, 6, dtype=torch.float64, requires_grad=True)
    gaps = start[:, :, None] - end[:, None]
    plain = gaps[..., :3].relu().amax(3) + gaps[..., 3:].norm(dim=3)
    weights = torch.rand_like(plain)
    found = [
        torch.autograd.grad(x, (start, end), weights) for x in (quasimetric(start, end), plain)
    ]
    assert_close(*found)
