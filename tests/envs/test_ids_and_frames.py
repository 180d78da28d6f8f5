"""Ids, text, parts of entries, smaller and stacked frames, and actions with parts."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import Box
from torchrl.data import Composite, Unbounded
from torchrl.envs import check_env_specs

from tests.envs.test_user_env import first_copy, play, sampled
from trl_explore.envs import EnvError, FrameStack, Resize
from trl_explore.modules import heads_for, learned_encoder
from trl_explore.modules.actions import action_encoder
from trl_explore.modules.flat import IdBits, TextBag
from trl_explore.modules.specs import ImageSpec, entries_of, parts_named
from trl_explore.transforms import ObservationView

WIDEST = np.iinfo(np.int64)


def spec_of(env):
    return env.full_observation_spec_unbatched["observation"]


@pytest.mark.parametrize(
    ("name", "space", "line", "shape"),
    [
        ("map", Box(0, 5976, (21, 79), np.int16), "symbolic grid", (21, 79, 1)),
        ("map", Box(0, 9, (64, 64), np.int32), "symbolic grid", (64, 64, 1)),
        ("map", Box(-1, 1, (3, 3), np.int8), "symbolic grid", (3, 3, 1)),
        ("map", Box(0, 400, (4, 12, 12), np.int32), "symbolic grid", (12, 12, 4)),
        ("map", Box(0, 10**6, (5, 5, 2), np.int64), "symbolic grid", (5, 5, 4)),
        ("map", Box(0, 12, (64,), np.int8), "categories [64] with [13 x 64] values", (64,)),
        ("tile_ids", Box(0, 255, (9, 9, 2), np.uint8), "symbolic grid", (9, 9, 2)),
        ("chars", Box(0, 255, (9, 9), np.uint8), "symbolic grid", (9, 9, 1)),
        ("item_ids", Box(100, 5976, (55,), np.int16), "categories [55] of int16", (55, 1, 1)),
        ("id", Box(WIDEST.min, WIDEST.max - 1, (2,), np.int64), "categories", (2, 1, 5)),
        ("map", spaces.MultiDiscrete(np.full((9, 9), 5000)), "symbolic grid", (9, 9, 1)),
        ("message", Box(0, 255, (256,), np.uint8), "text", (1, 256)),
        ("inv_strs", Box(0, 255, (55, 80), np.uint8), "text", (1, 4400)),
    ],
)
def test_ids_and_text_are_embedded_and_never_standardised(name, space, line, shape):
    env = sampled(spaces.Dict({name: space}))
    assert env.describe()[0].startswith(f"{name}: {line}") and len(env.describe()[0]) < 120
    spec = spec_of(env)
    assert spec.shape == shape and not ObservationView(spec).standardizes
    seen = play(env, 6)["observation"][0]
    assert spec.is_in(seen) and len(seen.unique(dim=0)) == 6
    encoder = learned_encoder(spec, 16, hidden_size=16, layers=None, lookup=True, presence=True)
    assert encoder(seen).shape == (6, 16) and sum(x.numel() for x in encoder.parameters()) < 10**6


@pytest.mark.parametrize(
    ("space", "line"),
    [
        (Box(0, 9, (2,), np.int64), "as quantities (if not, set env.read_as={x:categories})"),
        (Box(0, 255, (128,), np.uint8), "as quantities (if not, set env.read_as={x:categories})"),
        (Box(0, 255, (9, 9), np.uint8), "as 1 x 9 x 9 (if not, set env.read_as={x:grid})"),
        (Box(0, 4095, (48, 48), np.uint16), "as 1 x 48 x 48 (if not, set env.read_as={x:grid})"),
        (Box(0, 20, (4, 4), np.int32), "as ids (if not, set env.read_as={x:vector})"),
    ],
)
def test_where_a_space_cannot_tell_the_run_says_what_it_chose(space, line):
    assert sampled(spaces.Dict(x=space)).describe()[0].endswith(line)
    other = line.rpartition(":")[2].rstrip("})")
    chosen = sampled(spaces.Dict(x=space), read_as={"x": other})
    assert other in chosen.describe()[0] and "if not" not in chosen.describe()[0]
    check_env_specs(chosen)


def test_the_digits_of_an_id_give_it_back():
    env = sampled(Box(-5, 10**11, (3, 3), np.int64), read_as="grid")
    digits = env.reset()["observation"][0].long()
    ids = (digits * torch.tensor([1, 2**13, 2**26])).sum(-1) - 5
    assert ids.tolist() == first_copy(env).last.tolist()
    codes = IdBits((1,), [2**13])(torch.arange(2**13).unsqueeze(1))
    assert len(codes.unique(dim=0)) == 2**13


def test_floats_are_ids_only_if_they_are_whole():
    with pytest.raises(EnvError, match="a whole number within its space"):
        sampled(Box(0, 5, (3, 3)), read_as="grid").reset()


def test_texts_with_shared_words_are_near_and_a_string_is_read_when_named():
    texts = [b"You see a key.", b"You see a red key.", b"The door is locked!", b""]
    bags = TextBag((1, 20))(torch.tensor([[list(x.ljust(20, b"\0"))] for x in texts]).byte())
    assert bags[0] @ bags[1] > 2 * bags[0] @ bags[2] and not bags[3].any()
    env = sampled(spaces.Dict(note=spaces.Text(9), x=Box(0, 1)), keys=["note"])
    said = bytes(env.reset()["observation"][0, 0].tolist())
    assert said.rstrip(b"\0").decode() == first_copy(env).last["note"]


def test_a_key_names_parts_of_an_entry_for_the_env_and_for_a_view():
    space = spaces.Dict(stats=Box(0, 9, (6,), np.int64), map=Box(0, 99, (5, 7), np.int16))
    keys = ["stats[0:2]", "stats[-1]", "map[1:4, ::2]"]
    env = sampled(space, keys=keys, read_as={"stats[-1]": "categories"})
    seen, given = env.reset()["observation"][0], first_copy(env).last
    assert seen["stats[0:2]"].tolist() == given["stats"][:2].tolist()
    assert seen["stats[-1]"].tolist() == [given["stats"][-1]] and "stats[-1]: categories" in str(
        env.describe()
    )
    assert seen["map[1:4, ::2]"][..., 0].tolist() == given["map"][1:4, ::2].tolist()
    view = ObservationView(Unbounded(4), [("observation[2:]",), ("observation[0]",)], [])
    assert view(torch.arange(8.0).view(2, 4))["observation[2:]"].tolist() == [[2, 3], [6, 7]]
    of_each_frame = ObservationView(Unbounded(6), [("observation[-2:]",)], [], frames=2)
    assert of_each_frame(torch.arange(6.0)).tolist() == [1, 2, 4, 5]


@pytest.mark.parametrize("index", ["[6]", "[0:7]", "[2:2]", "[0,0]", "[::-1]", "[-7]", "[1:2:3:4]"])
def test_a_part_that_is_not_there_is_refused(index):
    with pytest.raises(ValueError, match=r"no part of that entry, whose shape is \[6\]"):
        parts_named({("stats",): Unbounded(6)}, [f"stats{index}"])


@pytest.mark.parametrize(
    ("shape", "convolutions"),
    [((4, 12, 12), 0), ((16, 12, 12), 1), ((3, 32, 32), 2), ((4, 84, 84), 3), ((3, 240, 320), 5)],
)
def test_the_default_network_is_sized_to_its_image(shape, convolutions):
    spec = ImageSpec(0, 255, shape, dtype=torch.uint8)
    encoder = learned_encoder(spec, 64, hidden_size=64, layers=None)
    assert sum(isinstance(x, torch.nn.Conv2d) for x in encoder.modules()) == convolutions
    assert encoder(spec.rand((2,))).shape == (2, 64)
    assert sum(x.numel() for x in encoder.parameters()) < 400_000


def test_resizing_averages_and_grey_is_luminance():
    spec = ImageSpec(0, 255, (3, 8, 8), dtype=torch.uint8)
    stripes = torch.zeros(1, 3, 8, 8, dtype=torch.uint8)
    stripes[:, 1, :, ::2] = 200
    small = Resize(spec, (2, 4), grey=True)._changed(spec, stripes)
    assert small.shape == (1, 1, 2, 4) and small[0, 0, 0, 1:3].tolist() == [59, 59]
    with pytest.raises(ValueError, match="no image"):
        Resize(Composite(x=Unbounded(3)), (2, 2))


def test_a_stack_holds_each_entrys_last_values_of_its_own_episode():
    space = {"camera": Box(0, 255, (6, 8, 3), np.uint8), "map": Box(0, 99, (3, 3), np.int16)}
    space |= {"room": spaces.Discrete(5), "speed": Box(-1, 1, (2,)), "on": spaces.MultiBinary(2)}
    plain, stacked = (sampled(spaces.Dict(space), seed=0) for _ in range(2))
    stacked = stacked.append_transform(FrameStack(spec_of(stacked), 3))
    singles, stacks = (play(env, 10)["observation"][0] for env in (plain, stacked))
    for t, frames in {0: [0, 0, 0], 1: [0, 0, 1], 6: [4, 5, 6], 8: [7, 7, 8]}.items():
        for (name,), spec in entries_of(spec_of(stacked)).items():
            parts = [torch.atleast_1d(x) for x in singles[name][frames]]
            assert stacks[name][t].equal(torch.cat(parts, 0 if name == "camera" else -1))
            assert spec.is_in(stacks[name][t])
    check_env_specs(stacked)


MOVE = {"turn": Box(-2, 4, (2,)), "gear": spaces.Discrete(3, start=-1)}
MIXED = spaces.Dict(move=spaces.Dict(MOVE), use=spaces.Tuple([spaces.MultiBinary(2)]))


@pytest.mark.parametrize(
    ("space", "joint", "line"),
    [
        (MIXED, False, "choices of [3, 2, 2], and 2 continuous"),
        (MIXED, True, "choices of [3, 2, 2], rounded from continuous values, and 2 continuous"),
        (
            spaces.Tuple([spaces.Discrete(3), spaces.MultiDiscrete([2, 4])]),
            True,
            "choices of [3, 2",
        ),
        (spaces.Dict(a=Box(0, 1, (2, 2)), b=Box(-np.inf, np.inf, ())), True, "5 continuous"),
        (spaces.Dict(only=spaces.Discrete(3)), True, "3 choices"),
    ],
)
def test_an_action_with_parts_reaches_the_env_in_its_own_form(space, joint, line):
    env = sampled(actions=space, joint_actions=joint)
    assert env.describe()[-1].startswith(f"action: {line}")
    assert play(env, 30).numel() == 30  # The env checks each action against its space.


def test_mixed_heads_are_categorical_and_gaussian():
    env = sampled(actions=MIXED, joint_actions=False)
    action = torch.tensor([[2, 0, 1, -1, 0.5]])
    env.step(env.reset().set("action", action))
    taken = first_copy(env).action
    assert (taken["move"]["gear"], *taken["use"][0], *taken["move"]["turn"]) == (1, 0, 1, -2, 2.5)
    assert action_encoder(env.action_spec_unbatched)(action).tolist() == [
        [0, 0, 1, 1, 0, 0, 1, -1, 0.5]
    ]
    heads, logits = heads_for(env.action_spec_unbatched), torch.randn(1, 9)
    *choices, mean = logits[0].split([3, 2, 2, 2])
    laws = [torch.distributions.Categorical(logits=x) for x in choices]
    normal = torch.distributions.Normal(mean, 1)
    chances = [x.log_prob(y) for x, y in zip(laws, action[0], strict=False)]
    expected = torch.stack([*chances, normal.log_prob(action[0, 3:]).sum()])
    assert torch.allclose(heads.log_prob(logits, action)[0], expected)
    entropies = torch.stack([*(x.entropy() for x in laws), normal.entropy().sum()])
    assert torch.allclose(heads.entropy(logits)[0], entropies)
