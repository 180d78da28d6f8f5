import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close
from torchrl.envs import CatFrames

from trl_explore.data import SequenceReplayBuffer
from trl_explore.envs import Atari

MASK = ("collector", "mask")


def tagged_stream(lengths, steps):
    """Env i plays episodes of the lengths `lengths[i]`, and observes (env, episode, t)."""
    rows = []
    for env, cycle in enumerate(lengths):
        episode, t, row = 0, 0, []
        for time in range(steps):
            done = t + 1 == cycle[episode % len(cycle)]
            row.append([env, episode, t, time, done])
            episode, t = (episode + 1, 0) if done else (episode, t + 1)
        rows.append(row)
    table = torch.tensor(rows)
    tags, done = table[..., :3], table[..., 4:].bool()
    terminated = done & (tags[..., 1:2] % 2 == 0)
    after = {"observation": tags + torch.tensor([0, 0, 1]), "reward": done.float(), "done": done}
    return TensorDict(
        observation=tags,
        time=table[..., 3],
        state=1 + torch.rand(len(lengths), steps, 2),
        is_init=tags[..., 2:] == 0,
        next=after | {"terminated": terminated, "truncated": done & ~terminated},
        batch_size=[len(lengths), steps],
    )


def filled(stream, capacity, chunk=7, **options):
    buffer = SequenceReplayBuffer(capacity, state_keys=["state"], **options)
    for part in stream.split(chunk, dim=1):
        buffer.extend(part)
    return buffer


def assert_windows_equal_the_stream(batch, stream):
    real = batch[MASK]
    original = stream[batch["observation"][..., 0], batch["time"]]
    for key, value in original.exclude("state").items(True, True):
        assert torch.equal(batch[key][real], value[real]), key
    assert (batch["time"].diff()[real[:, :-1]] == 1).all()
    assert torch.equal(batch["state"][:, 0], original["state"][:, 0] * real[:, :1])
    assert not batch["state"][:, 1:].any()


def test_after_five_wraps_no_window_spans_the_write_head_and_every_new_episode_is_flagged():
    stream = tagged_stream([[3, 1, 9], [40, 2]], 25 * 5 + 3)
    buffer = SequenceReplayBuffer(50, burn_in=2, unroll=4, lookahead=2, state_keys=["state"])
    for part in stream.split(3, dim=1):
        buffer.extend(part)
        if len(buffer):
            assert_windows_equal_the_stream(buffer[:], stream)
    batch = buffer.sample(10_000)
    assert_windows_equal_the_stream(batch, stream)
    assert batch["time"].min() >= stream.shape[1] - 25
    changes = batch["observation"][..., 1].diff() != 0
    assert changes.any() and torch.equal(changes, batch["is_init"][:, 1:, 0])


@pytest.mark.parametrize("seed", range(25))
def test_any_layout_returns_the_stream(seed):
    torch.manual_seed(seed)
    burn_in, unroll, lookahead, slack, chunk = torch.randint(9, (5,)).tolist()
    stream = tagged_stream(torch.randint(1, 7, (3, 4)).tolist(), 90)
    capacity = 3 * (burn_in + 2 * unroll + lookahead + 1) + slack
    buffer = SequenceReplayBuffer(
        capacity, burn_in=burn_in, unroll=unroll + 1, lookahead=lookahead, state_keys=["state"]
    )
    for part in stream.split(1 + chunk**2, dim=1):
        buffer.extend(part)
        if len(buffer):
            assert_windows_equal_the_stream(buffer[:], stream)
    assert set(buffer.sample(2000)["index"].flatten().tolist()) == set(buffer.storage.live())


@pytest.mark.parametrize("capacity", [120, 4000])
def test_the_size_of_the_chunks_does_not_matter(capacity):
    stream = tagged_stream([[5], [1], [3, 20], [64]], 7 * 64)
    first, *others = (
        filled(stream, capacity, chunk, burn_in=3, unroll=5, lookahead=1)[:] for chunk in (1, 7, 64)
    )
    assert len(first) > 0 and all((first == other).all() for other in others)


def test_every_step_of_short_and_long_episodes_is_learned_from_once():
    stream = tagged_stream([[1, 3, 40]], 44 * 2 + 2)
    windows = filled(stream, 1000, burn_in=6, unroll=8, lookahead=2)[:]
    assert windows.shape[1] == 16
    assert windows["time"][:, 6:14].flatten().tolist() == list(range(88))
    assert windows["next", "reward"][:, 6:14].sum() == 6
    assert windows[MASK][0].tolist() == [False] * 6 + [True] * 10


def test_a_stream_that_begins_in_mid_episode_has_no_window_without_a_state():
    stream = tagged_stream([[100]], 40)
    windows = filled(stream[:, 5:], 100, burn_in=2, unroll=4)[:]
    assert windows[MASK].all()
    assert_windows_equal_the_stream(windows, stream)


def test_a_reset_from_outside_truncates_the_episode():
    stream = tagged_stream([[100], [4], [100]], 4)
    buffer = filled(stream, 100, unroll=8)
    buffer.extend(stream)
    windows = buffer[:]
    assert windows["next", "truncated"][:, 3, 0].tolist() == [True, False, True]
    assert torch.equal(windows["next", "observation"][:, :4], stream["next", "observation"])
    assert torch.equal(windows["observation"][:, 4:], stream["observation"])


def test_steps_out_of_order_are_refused_and_nothing_is_lost():
    stream = tagged_stream([[100], [100]], 24)
    buffer = filled(stream[:, :8], 100, unroll=4)
    with pytest.raises(ValueError, match="do not continue one another"):
        buffer.extend(stream[:, 9:])
    with pytest.raises(ValueError, match="unflattened"):
        SequenceReplayBuffer(100, unroll=4).extend(stream.exclude("is_init").reshape(-1))
    with pytest.raises(ValueError, match="holds 2 envs' streams, but got 1"):
        buffer.extend(stream[:1, 8:])
    buffer.extend(stream[:, 8:])
    assert len(buffer) == 12
    assert_windows_equal_the_stream(buffer[:], stream)


def test_too_little_room_or_data_is_named():
    stream = tagged_stream([[5]] * 4, 3)
    with pytest.raises(ValueError, match="Raise it to 60"):
        filled(stream, 59, unroll=8)
    with pytest.raises(RuntimeError, match="no whole window"):
        filled(stream, 60, unroll=8).sample(1)
    with pytest.raises(KeyError, match="reads 'state'"):
        filled(stream.exclude("state"), 60, unroll=8)


def test_pairs_stay_inside_their_episode_and_reach_its_last_observation():
    buffer = filled(tagged_stream([[1, 4], [30]], 100), 80, unroll=4)
    pairs = buffer.sample_pairs(5000, max_gap=3)
    first, second = pairs["observation"], pairs["next", "observation"]
    assert torch.equal(first[:, :2], second[:, :2])
    assert torch.equal(second[:, 2] - first[:, 2], pairs["gap"])
    assert set(pairs["gap"].tolist()) == {1, 2, 3} and second[:, 2].max() == 30


def test_a_pair_comes_with_its_first_steps_entries():
    stream = tagged_stream([[1, 4], [30]], 100)
    buffer = filled(stream.set("action", stream["observation"]), 80, unroll=4)
    pairs = buffer.sample_pairs(500, max_gap=3)
    assert pairs["action"].equal(pairs["observation"])


def test_sequences_of_another_length_begin_from_a_stored_state():
    stream = tagged_stream([[1, 4], [30]], 100)
    batch = filled(stream, 80, burn_in=1, unroll=4).sample_sequences(200, 17)
    assert batch.shape == (200, 17)
    assert_windows_equal_the_stream(batch, stream)


@pytest.mark.parametrize("skipped", [0, 5])
def test_rebuilt_stacks_equal_what_the_policy_saw(skipped):
    env = Atari("Freeway", 2, max_steps=9).append_transform(CatFrames(4, -3, ["observation"]))
    stream = env.rollout(60, break_when_any_done=False)[:, skipped:]
    stream["place"] = torch.arange(stream.numel()).view(stream.shape)
    stream["is_init"] = (
        stream["next", "done"].roll(1, 1).index_fill(1, torch.tensor(0), not skipped)
    )
    buffer = SequenceReplayBuffer(40, burn_in=2, unroll=3, frame_stack=4, step_keys=["place"])
    for part in stream.split(5, dim=1):
        buffer.extend(part)
        windows = buffer[:]
        seen = stream.reshape(-1)[windows["place"]]
        for key in ("observation", ("next", "observation")):
            assert windows[key].dtype == torch.uint8 and torch.equal(windows[key], seen[key])


def test_stacks_padded_with_zeros_are_refused():
    stacking = CatFrames(4, -3, ["observation"], padding="constant")
    with pytest.raises(ValueError, match="padding='same'"):
        rollout = Atari("Freeway").append_transform(stacking).rollout(4)
        SequenceReplayBuffer(40, unroll=3, frame_stack=4).extend(rollout)


def atari_steps(envs, stack):
    frames, flag = torch.zeros(envs, 1, stack, 84, 84).byte(), torch.zeros(envs, 1, 1).bool()
    after = {"observation": frames, "reward": flag.float(), "done": flag, "terminated": flag}
    state = torch.zeros(envs, 1, 512 + 256 + 19)
    steps = {"observation": frames, "action": flag.long(), "state": state, "next": after}
    return TensorDict(steps, [envs, 1])


@pytest.mark.parametrize("stack", [1, 4])
def test_frames_are_stored_once(stack):
    options = {"burn_in": 40, "unroll": 80, "frame_stack": stack, "state_keys": ["state"]}
    small, step = SequenceReplayBuffer(10_000, **options), atari_steps(4, stack)
    small.extend(step)
    held = [*small.storage.streams.tensors(), *small.storage.states.values()]
    assert 70.5e6 < sum(part.nbytes for part in held) == small.bytes_needed(step) < 72e6
    assert SequenceReplayBuffer(10**6, **options).bytes_needed(atari_steps(128, stack)) < 7.2e9


def test_a_memory_mapped_buffer_gives_the_same_windows_and_leaves_no_file(tmp_path):
    stream, folder = tagged_stream([[1], [7]], 100), tmp_path / "scratch space"
    mapped = filled(stream, 60, unroll=4, memmap_dir=folder)
    assert (mapped[:] == filled(stream, 60, unroll=4)[:]).all()
    frames = mapped.storage.streams.observations["observation"].frames
    assert frames.untyped_storage().filename.startswith(str(folder))
    assert not list(folder.iterdir())


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_restored_buffer_goes_on_as_the_original(tmp_path, on_disk):
    stream = tagged_stream([[1, 2], [7]], 100)
    original = filled(stream[:, :70], 60, unroll=4, burn_in=1)
    original.update_priority(original[:]["index"][:, 0], torch.rand(len(original)))
    restored = SequenceReplayBuffer(60, unroll=4, burn_in=1, state_keys=["state"])
    if on_disk:
        original.dumps(tmp_path)
        restored.loads(tmp_path)
    else:
        restored.load_state_dict(original.state_dict())
    samples = []
    for buffer in (original, restored):
        buffer.extend(stream[:, 70:80])
        torch.manual_seed(1)
        samples.append(buffer.sample(50).to_dict())
    assert_close(*samples, rtol=0, atol=0)


def test_saving_copies_no_steps_and_writes_only_those_that_are_there(tmp_path):
    buffer = filled(tagged_stream([[7]] * 2, 20), 10**6, unroll=10**3)
    streams = buffer.storage.streams
    (saved,) = streams.state_dict()["observations"]
    assert saved["frames"].data_ptr() == streams.observations["observation"].frames.data_ptr()
    torch.save(streams.state_dict(), tmp_path / "streams.pt")
    assert (tmp_path / "streams.pt").stat().st_size < 10_000


def test_an_emptied_buffer_takes_a_new_stream():
    buffer = filled(tagged_stream([[5]] * 2, 50), 60, unroll=4)
    buffer.empty()
    assert len(buffer) == 0
    stream = tagged_stream([[3]], 9)
    for step in stream.unbind(1):
        buffer.add(step)
    assert_windows_equal_the_stream(buffer.sample(20), stream)
