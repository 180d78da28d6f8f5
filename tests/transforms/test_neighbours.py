"""Every bonus beside TorchRL's collectors, samplers, post-processors and transforms.

Each test names its row in the table of docs/your_code.md, and whether that is right or refused.
"""

import copy
import re
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close
from torchrl import data, envs
from torchrl.collectors import (
    AsyncBatchedCollector,
    MultiAsyncCollector,
    MultiSyncCollector,
)
from torchrl.data import replay_buffers as samplers
from torchrl.data.postprocs import DensifyReward
from torchrl.envs import transforms as stock

from tests.transforms.neighbours import (
    BONUS,
    TOTAL,
    assert_right,
    collected,
    episodes_in,
    made_for,
    nudge,
    plain_env,
    with_bonus,
)
from tests.transforms.test_contract import BONUSES, CONTRASTIVE
from trl_explore.modules import steps_compiled_with
from trl_explore.objectives import IntrinsicLoss
from trl_explore.transforms import EpisodicReward, MixRewards, NStepReturns

ROWS = {}
every_bonus = pytest.mark.parametrize("kind", BONUSES)


def row(verdict, *names):
    ROWS.update({(name, verdict): None for name in names})
    return lambda test: test


def remembers(bonus):
    return bonus.state_keys or isinstance(bonus, EpisodicReward)


def stored(batches, sampler=None, *transforms, **options):
    buffer = data.TensorDictReplayBuffer(
        storage=data.LazyTensorStorage(500), sampler=sampler, batch_size=24, **options
    )
    for transform in transforms:
        buffer.append_transform(transform)
    for batch in batches:
        buffer.extend(batch.reshape(-1))
    return buffer


def slices(kind=samplers.SliceSampler, **options):
    return kind(slice_len=4, traj_key=("collector", "traj_ids"), **options)


def gradients(bonus, batch, loss=None):
    terms = (IntrinsicLoss(bonus) if loss is None else loss)(batch)
    total = sum(x for name, x in terms.items() if name.startswith("loss_"))
    weights = [x for x in bonus.parameters() if x.requires_grad]
    return torch.autograd.grad(total, weights, materialize_grads=True) if weights else ()


# Collectors.


@row("right", "Collector", "reset_at_each_iter", "split_trajs")
@every_bonus
@pytest.mark.parametrize("option", [{}, {"reset_at_each_iter": True}, {"split_trajs": True}])
def test_on_a_collectors_env(kind, option):
    env, bonus = with_bonus(kind, batched=bool(option))
    batches = collected(env, **option)
    assert_right(bonus, episodes_in(batches))
    real = batches[-1].get(("collector", "mask"), ...)
    assert_close(
        bonus(batches[-1].clone())[BONUS][real], batches[-1][BONUS][real], atol=1e-4, rtol=0
    )


@row("right", "postproc=bonus.follow", "set_truncated")
@every_bonus
@pytest.mark.parametrize("option", [{}, {"reset_at_each_iter": True}, {"set_truncated": True}])
def test_following_a_collector(kind, option):
    bonus = made_for(kind, env := plain_env())
    batches = collected(env, postproc=bonus.follow, **option)
    steps = torch.cat(batches, dim=1).reshape(-1)
    steps["collector", "traj_ids"] = steps["is_init"].flatten().cumsum(0)
    assert_right(bonus, episodes_in([steps]))


def all_bonuses():
    env = plain_env(batched=False)
    return [made_for(kind, env, out_key=f"bonus{place}") for place, kind in enumerate(BONUSES)]


def worker_env(bonuses=()):
    return plain_env(*bonuses, batched=False)


def multi(kind, **options):
    options = {"frames_per_batch": 16, "total_frames": 96, **options}
    return kind([worker_env] * 2, None, **options)


@row("right", "MultiSyncCollector", "MultiAsyncCollector", "cat_results")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (MultiSyncCollector, {"cat_results": 0}),
        (MultiSyncCollector, {"cat_results": "stack"}),
        (MultiAsyncCollector, {}),
    ],
)
@pytest.mark.slow
def test_following_several_workers(kind, options):
    bonuses, collector = all_bonuses(), multi(kind, **options)
    batches = [batch.clone() for batch in collector]
    collector.shutdown()
    for bonus in bonuses:
        assert_right(bonus, episodes_in([bonus.follow(batch.clone()) for batch in batches]))


@row("right", "share_memory()")
@pytest.mark.parametrize(
    "kind", [MultiSyncCollector, pytest.param(MultiAsyncCollector, marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_shared_weights_reach_the_workers(kind):
    bonuses = [bonus.share_memory() for bonus in all_bonuses()]
    arguments = [{"bonuses": [bonus.clone() for bonus in bonuses]} for _ in range(2)]
    collector = multi(kind, create_env_kwargs=arguments, total_frames=256)
    batches = iter(collector)
    first = next(batches).clone()
    for bonus in bonuses:
        assert_right(bonus, episodes_in([first]))
        nudge(bonus)
    # Batches that were under way mix both weights, so take episodes that began well afterwards.
    later = episodes_in([batch.clone() for batch in batches][6:])
    collector.shutdown()
    for bonus in bonuses:
        assert_right(bonus, [episode for episode in later if episode["is_init"][0]])


@row("right", "AsyncBatchedCollector")
def test_steps_that_arrive_one_by_one_need_a_clone_on_each_env():
    def policy(step):
        return step.set("action", torch.randint(3, step.batch_size))

    bonuses = all_bonuses()
    makers = [lambda: worker_env([bonus.clone() for bonus in bonuses])] * 3
    collector = AsyncBatchedCollector(makers, policy=policy, frames_per_batch=30, total_frames=60)
    steps = torch.cat([batch.clone() for batch in collector]).contiguous()
    collector.shutdown()
    rows = [steps[torch.as_tensor(steps["env_index"]) == row] for row in range(3)]
    for place, own in enumerate(rows):
        own["collector", "traj_ids"] = 3 * own["is_init"].flatten().cumsum(0) + place
    for bonus in bonuses:
        assert_right(bonus, episodes_in(rows))
        if remembers(bonus):
            with pytest.raises(ValueError, match="a clone of the bonus on each env"):
                bonus.clone().follow(steps.clone())


@row("refused", "ParallelEnv")
@pytest.mark.slow
def test_a_copy_in_a_worker_is_refused_and_one_outside_is_right(capfd):
    bonus = made_for(BONUSES[-2], worker_env())
    with pytest.raises(RuntimeError):
        envs.ParallelEnv(2, lambda: worker_env([copy.deepcopy(bonus)])).reset()
    assert "would never follow the learner's" in capfd.readouterr().err
    outside = envs.ParallelEnv(2, worker_env).append_transform(bonus)
    assert_right(bonus, episodes_in(collected(outside)))
    outside.close(raise_if_closed=False)


@row("refused", "track_traj_ids=False")
@every_bonus
def test_workers_without_episode_numbers_never_share_a_memory(kind):
    bonus = made_for(kind, plain_env())
    first, second = (collected(plain_env(), 2) for _ in range(2))
    order = [x.exclude("collector") for x in (first[0], second[1])]
    bonus.follow(order[0])
    if remembers(bonus):
        with pytest.raises(ValueError, match="traj_ids"):
            bonus.follow(order[1])
    batches = [bonus.follow(x) for pair in zip(first, second, strict=True) for x in numbered(*pair)]
    assert_right(bonus, episodes_in(batches))


def numbered(*batches):
    for worker, batch in enumerate(batches):
        yield batch.clone().set(key := ("collector", "traj_ids"), batch[key] + 1000 * worker)


@row("refused", "compact_obs", "NextStateReconstructor")
@every_bonus
def test_missing_last_observations_are_refused(kind):
    env, bonus = with_bonus(kind)
    buffer = stored(collected(env, compact_obs=True), slices(), stock.NextStateReconstructor())
    with pytest.raises((ValueError, KeyError), match=r"compact_obs=False|reads \('next', 'peer"):
        IntrinsicLoss(bonus)(buffer.sample())


# Samplers.


@row("right", "RandomSampler", "SamplerWithoutReplacement", "ConsumingSampler", "SliceSampler")
@row("right", "SliceSamplerWithoutReplacement", "StreamingSliceSampler", "Sequence")
@every_bonus
def test_a_sample_scores_as_the_env_did_and_its_total_is_never_stale(kind):
    env, bonus = with_bonus(kind)
    batches = [torch.cat(collected(env, 4), dim=1)]
    buffers = [
        stored(batches, sampler)
        for sampler in (
            samplers.RandomSampler(),
            samplers.SamplerWithoutReplacement(),
            samplers.ConsumingSampler(),
            slices(),
            slices(strict_length=False),
            slices(samplers.SliceSamplerWithoutReplacement),
            slices(samplers.StreamingSliceSampler),
        )
    ]
    buffers.append(stored(batches, sample_unit=samplers.Sequence(4, "include_reset")))
    samples = [buffer.sample() for buffer in buffers]
    for sample in samples:
        assert_close(bonus(sample.clone())[BONUS], sample[BONUS], atol=1e-4, rtol=1e-3)
    nudge(bonus)
    buffers[0].append_transform(bonus.clone())
    for sample in (*map(bonus, samples), buffers[0].sample()):
        assert_close(sample[TOTAL], sample["next", "reward"] + sample[BONUS])


@every_bonus
def test_flat_slices_train_and_score_through_time(kind):
    env, bonus = with_bonus(kind)
    flat = stored([torch.cat(collected(env, 4), dim=1)], slices()).sample()
    nudge(bonus)
    assert_close(bonus(flat.clone())[BONUS], bonus(flat.reshape(6, 4).clone())[BONUS].flatten(0, 1))
    if kind not in CONTRASTIVE:  # Its negatives are the batch's other rows.
        assert_close(
            gradients(bonus, flat), gradients(bonus, flat.reshape(6, 4)), atol=1e-5, rtol=0
        )


@row("right", "shuffled minibatch")
@pytest.mark.parametrize(
    "kind", [pytest.param(x, marks=[pytest.mark.slow] * (x not in BONUSES[:3])) for x in BONUSES]
)
@pytest.mark.parametrize(
    "layout", ["shuffled", *(pytest.param(x, marks=pytest.mark.slow) for x in ("whole", "sliced"))]
)
def test_compiled_and_eager_agree_on_a_flat_batch(kind, layout):
    env, bonus = with_bonus(kind, batched=False)
    rollout = collected(env, 1)[0][:3] if layout == "shuffled" else collected(env, 1)[0]
    batch = {"whole": rollout, "shuffled": rollout[torch.tensor([2, 0, 1])]}.get(layout)
    batch = stored(collected(env, 6), slices()).sample() if batch is None else batch
    nudge(bonus)
    torch.compiler.reset()
    with steps_compiled_with("aot_eager"):
        compiled = torch.compile(IntrinsicLoss(bonus), backend="aot_eager", fullgraph=True)
        assert_close(
            gradients(bonus, batch, compiled), gradients(bonus, batch), atol=1e-5, rtol=1e-3
        )


@row("refused", "reshaped shuffle")
@every_bonus
def test_rows_that_are_no_sequences_are_refused_or_do_not_matter(kind):
    env, bonus = with_bonus(kind)
    sample = stored(collected(env)).sample()
    if bonus.state_keys:
        with pytest.raises(ValueError, match=r"reshape\(-1\)"):
            bonus(sample.reshape(4, 6))
    else:
        assert_close(bonus(sample.reshape(4, 6).clone())[BONUS].flatten(0, 1), sample[BONUS])


# Post-processors, and transforms on a buffer.


@row("refused", "MultiStep", "MultiStepTransform")
@row("right", "NStepReturns")
@every_bonus
def test_merged_steps_are_refused_and_the_advice_gives_fresh_n_step_returns(kind):
    env, bonus = with_bonus(kind)
    rollout = torch.cat(collected(env), dim=1)
    on_a_buffer = stored([rollout[0]], None, stock.MultiStepTransform(3, 0.5), bonus.clone())
    for merged in (lambda: bonus(data.MultiStep(0.5, 3)(rollout.clone())), on_a_buffer.sample):
        with pytest.raises(ValueError, match="NStepReturns"):
            merged()
    nudge(bonus)
    single = bonus(stored([rollout], slices()).sample())
    merged = NStepReturns(3, 0.5)(single)
    for place in range(24):
        steps = int(merged["steps_to_next_obs"][place])
        assert steps == min(3, 4 - place % 4)
        expected = sum(0.5**k * single[TOTAL][place + k] for k in range(steps))
        assert_close(merged[TOTAL][place], expected)
        assert merged["next", "observation"][place].equal(
            single["next", "observation"][place + steps - 1]
        )


@row("refused", "Reward2GoTransform")
@row("right", "DensifyReward")
@every_bonus
def test_sums_over_time_are_never_stale(kind):
    env, bonus = with_bonus(kind)
    rollout = torch.cat(collected(env), dim=1)
    to_go = stock.Reward2GoTransform(in_keys=[TOTAL], out_keys=["to_go"])
    with pytest.raises(ValueError, match="off the buffer"):
        stored([rollout], None, to_go, bonus.clone()).sample()
    dense = bonus(DensifyReward()(rollout.clone()))
    assert_close(dense[TOTAL], dense["next", "reward"] + rollout[BONUS], atol=1e-4, rtol=0)


# Transforms on the env.

OBSERVED = {"in_keys": ["observation"]}
REWRITERS = {
    "ObservationNorm": lambda: stock.ObservationNorm(1.0, 2.0, **OBSERVED),
    "CatFrames": lambda: stock.CatFrames(2, dim=-1, **OBSERVED),
    "VecNormV2": lambda: stock.VecNormV2(**OBSERVED),
    "TimeMaxPool": lambda: stock.TimeMaxPool(T=2, **OBSERVED),
    "ClipTransform": lambda: stock.ClipTransform(high=0.5, **OBSERVED),
    "CatTensors": lambda: stock.CatTensors(["observation"], "observation"),
    "FrameSkipTransform": lambda: stock.FrameSkipTransform(2),
    "NoopResetEnv": lambda: stock.NoopResetEnv(1),
}
BYSTANDERS = {
    "RewardScaling": lambda: stock.RewardScaling(0.0, 2.0, in_keys=["reward"]),
    "TrajCounter": stock.TrajCounter,
    "RandomTruncationTransform": lambda: stock.RandomTruncationTransform(3, 7, prob=0.5),
    "TerminateTransform": lambda: stock.TerminateTransform(lambda x: x["step_count"] > 5),
    "FiniteTensorDictCheck": stock.FiniteTensorDictCheck,
}


@row("refused", *REWRITERS)
@every_bonus
@pytest.mark.parametrize("name", REWRITERS)
@pytest.mark.slow_except(name=["ObservationNorm", "CatFrames"])
def test_what_changes_its_input_goes_before_a_bonus(kind, name):
    with pytest.raises(ValueError, match="after it"):
        with_bonus(kind, after=[REWRITERS[name]()], batched=False)[0].reset()
    if name in ("FrameSkipTransform", "NoopResetEnv"):  # They step the env under all transforms.
        env = plain_env(batched=False)
        env.insert_transform(0, REWRITERS[name]())
        env = env.append_transform(bonus := made_for(kind, env))
    else:
        env, bonus = with_bonus(kind, before=[REWRITERS[name]()], batched=False)
    assert_right(bonus, episodes_in(collected(env, 4)))


@row("right", *BYSTANDERS, "StepCounter", "InitTracker", "SerialEnv")
@every_bonus
def test_other_transforms_may_stand_on_either_side(kind):
    others = [make() for make in BYSTANDERS.values()]
    env = envs.SerialEnv(2, worker_env).append_transform(others[0]).append_transform(others[1])
    bonus = made_for(kind, env)
    for transform in (bonus, MixRewards(), *others[2:]):
        env = env.append_transform(transform)
    batches = collected(env)
    assert_right(bonus, episodes_in(batches))
    assert_close(batches[0][TOTAL], batches[0]["next", "reward"] + batches[0][BONUS])


@row("right", "RewardSum")
@every_bonus
def test_an_episodes_bonus_can_be_summed(kind):
    keys = ["reward", "intrinsic_reward", "total_reward"]
    sums = stock.RewardSum(keys, [f"sum_{x}" for x in keys], reset_keys=["_reset"] * 3)
    env, bonus = with_bonus(kind, after=[sums])
    assert_right(bonus, episodes := episodes_in(collected(env)))
    for key in keys:
        for episode in episodes:
            assert_close(episode["next", f"sum_{key}"], episode["next", key].cumsum(0))


@row("refused", "RewardClipping")
@every_bonus
def test_a_reward_that_is_rewritten_after_the_mix_is_refused(kind):
    with pytest.raises(ValueError, match="Append MixRewards after it"):
        with_bonus(kind, after=[stock.RewardClipping(-1, 0.5)])[0].reset()
    env, bonus = with_bonus(kind, after=[stock.RewardClipping(-1, 0.5, in_keys=["total_reward"])])
    with pytest.raises(ValueError, match="scale and clip"):
        bonus(env.rollout(3))


@row("refused", "ConditionalSkip", "MultiAction")
@every_bonus
def test_steps_that_a_bonus_cannot_see_are_refused(kind):
    skip = stock.ConditionalSkip(lambda step: step["step_count"] % 2 == 1)
    with pytest.raises(ValueError, match="Skip inside the env"):
        with_bonus(kind, before=[skip])[0].reset()
    with pytest.raises(ValueError, match="after it"):
        with_bonus(kind, after=[stock.MultiAction()])[0].reset(TensorDict(batch_size=[3]))


def test_the_manuals_table_has_each_row_with_its_verdict():
    page = (Path(__file__).parents[2] / "docs" / "your_code.md").read_text()
    lines = re.findall(r"^\| (.+?) \| (correct|refused)", page, re.MULTILINE | re.IGNORECASE)
    for name, verdict in ROWS:
        found = {
            said.lower() for parts, said in lines if re.search(rf"\b{re.escape(name)}(?!\w)", parts)
        }
        assert verdict.replace("right", "correct") in found, name
