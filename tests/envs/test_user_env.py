"""The door: what each space becomes, and what is refused there."""

import os

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import Box
from gymnasium.wrappers import FrameStackObservation
from torchrl.collectors import Collector
from torchrl.data import Composite
from torchrl.envs import GymEnv, PendulumEnv, check_env_specs
from torchrl.objectives import SoftUpdate

from tests import own_envs
from trl_explore.envs import (
    EnvError,
    GymSimulators,
    GymVectorEnv,
    Labyrinth,
    TaskBatch,
    TorchRLSimulators,
    UserEnv,
)
from trl_explore.modules import FlatEncoder, QNetwork, RecurrentQNetwork, learned_encoder
from trl_explore.modules.specs import ImageSpec, entries_of
from trl_explore.objectives import NStepDQNLoss, R2D2Loss
from trl_explore.transforms import AgentMemory
from trl_explore.transforms.keys import time_limit


def sampled(observations=None, actions=None, spoil=None, keys=None, **options):
    kwargs = {"observations": observations, "actions": actions, "spoil": spoil}
    return UserEnv(GymSimulators("Sampled-v0", 1, kwargs=kwargs, observation_keys=keys), **options)


def room(num_envs=3, asynchronous=False, **kwargs):
    return UserEnv(
        GymSimulators("Room-v0", num_envs, kwargs=kwargs, asynchronous=asynchronous), seed=0
    )


def play(env, steps=20):
    return env.rollout(steps, break_when_any_done=False)


def first_copy(env):
    return env.simulators.copies[0].unwrapped


def spec_of(env):
    return env.full_observation_spec_unbatched["observation"]


@pytest.mark.parametrize(
    ("space", "shape", "dtype", "as_planes"),
    [
        (Box(0, 255, (5, 5, 3), np.uint8), (3, 5, 5), torch.uint8, lambda x: x.transpose(2, 0, 1)),
        (Box(0, 255, (3, 9, 7), np.int64), (3, 9, 7), torch.uint8, lambda x: x),
        (Box(0, 1, (12, 5, 5), np.bool_), (12, 5, 5), torch.uint8, lambda x: 255 * x),
        (Box(0, 1, (5, 5, 8)), (8, 5, 5), torch.float32, lambda x: x.transpose(2, 0, 1)),
        (Box(0, 255, (8, 8), np.uint8), (1, 8, 8), torch.uint8, lambda x: x[None]),
        (
            Box(0, 255, (40, 40, 1), np.float64),
            (1, 40, 40),
            torch.float32,
            lambda x: x[None, ..., 0] / 255,
        ),
        (Box(0, 4095, (1, 6, 6), np.uint16), (1, 6, 6), torch.float32, lambda x: x / 4095),
        (Box(-1, 1, (1, 6, 6), np.float16), (1, 6, 6), torch.float32, lambda x: x / 2 + 0.5),
        (
            Box(0, 255, (4, 6, 7, 3), np.uint8),
            (12, 6, 7),
            torch.uint8,
            lambda x: np.concatenate([frame.transpose(2, 0, 1) for frame in x]),
        ),
    ],
)
def test_an_image_of_any_layout_and_dtype_meets_convolutions(space, shape, dtype, as_planes):
    env = sampled(space)
    seen, spec = env.reset()["observation"], spec_of(env)
    assert isinstance(spec, ImageSpec) and (spec.shape, spec.dtype) == (shape, dtype)
    np.testing.assert_allclose(seen[0], as_planes(first_copy(env).last), atol=1e-3)
    encoder = learned_encoder(spec, 8)
    assert encoder.convolutions[0].in_channels == shape[0] and encoder(seen).shape == (1, 8)


@pytest.mark.parametrize(
    ("space", "line"),
    [
        (Box(-1, 1, (4, 6)), "vector [4, 6] of float32"),  # Stacked vectors.
        (Box(0, 9, (), np.int32), "vector [] of int32"),
        (Box(0, 255, (128,), np.uint8), "vector [128] of uint8"),
        (Box(0, 5, (7, 7, 2), np.int64), "symbolic grid [7, 7, 2] of int64"),
        (spaces.Discrete(9, start=4), "discrete with 9 values"),
        (spaces.MultiDiscrete([3, 4], start=[-1, 7]), "discrete [2] with [3, 4] values"),
        (spaces.MultiBinary(5), "vector [5] of int8"),
    ],
)
def test_it_says_what_it_took_an_observation_for(space, line):
    env = sampled(space)
    assert env.describe()[0].partition(", as quantities")[0] == f"observation: {line}"
    check_env_specs(env)
    assert spec_of(env).is_in(play(env)["observation"][0, 9])


@pytest.mark.parametrize(
    ("high", "given", "dtype"),
    [
        (2**24, np.int64, torch.float32),
        (2**24 + 1, np.int32, torch.int64),
        (2**62 + 1, np.int64, torch.int64),
        (2**60 + 1, np.uint64, torch.int64),
    ],
)
def test_integers_that_float32_would_merge_stay_integers(high, given, dtype):
    value = np.array([high, high - 1], given)
    env = sampled(Box(0, high, (2,), given), spoil=lambda _, *rest: (value, *rest))
    seen = play(env, 3)["next", "observation"][0, 2]
    assert seen.tolist() == [high, high - 1] and seen.dtype == spec_of(env).dtype == dtype
    assert spec_of(env).is_in(seen)


def test_an_array_keeps_its_dtype_and_layout():
    space = spaces.Dict(camera=Box(0, 255, (5, 5, 3), np.uint8), arm=Box(-1, 1, (2,), np.float64))
    seen = (env := sampled(space, read_as="array")).reset()["observation"][0]
    for name, given in first_copy(env).last.items():
        np.testing.assert_array_equal(seen[name].numpy(), given, strict=True)


def test_a_bonus_finds_the_time_limit_of_any_source():
    envs = [
        UserEnv(GymSimulators("CartPole-v1")).append_transform(AgentMemory(4)),
        UserEnv(GymSimulators("CartPole-v1", max_steps=7)),
        UserEnv(TorchRLSimulators(PendulumEnv, max_steps=9)),
        GymVectorEnv(gymnasium.make_vec("Pendulum-v1", 2, "sync")),
    ]
    assert list(map(time_limit, envs)) == [500, 7, 9, 200]


def test_a_guess_can_be_overruled():
    space = spaces.Dict(board=Box(-1, 1, (6, 7)), scan=Box(0, 1, (40, 40)))
    specs = spec_of(sampled(space, read_as={"board": "image", "scan": "vector"}))
    assert isinstance(specs["board"], ImageSpec) and specs["scan"].shape == (1600,)
    with pytest.raises(ValueError, match="no entry 'bored': it has board, scan"):
        sampled(space, read_as={"bored": "image"})


def test_structure_is_kept_and_text_is_left_out_by_name():
    env = UserEnv(GymSimulators("Everything-v0", 2))
    check_env_specs(env)
    assert [".".join(x) for x in entries_of(spec_of(env))] == [
        *("done", "sensors.camera", "sensors.depth", "sensors.heat"),
        *("shape_.0", "shape_.1", "shape_.2", "training"),
    ]
    assert "mission: left out, as it is text" in env.describe()
    seen = env.reset()["observation"]
    assert seen["shape_", "0"][0] == first_copy(env).last["shape"][0] + 2


def test_entries_are_picked_by_name_or_by_group():
    space = own_envs.everything().observation_space
    assert {x[0] for x in entries_of(spec_of(sampled(space, keys=["sensors"])))} == {"sensors"}
    assert spec_of(sampled(space, keys=["sensors.depth"])).shape == (2, 6, 6)
    assert sampled(space, keys=["mission"]).describe()[0].startswith("mission: text")
    with pytest.raises(ValueError, match="'observation' is a Sequence space"):
        sampled(spaces.Sequence(spaces.Discrete(2)))


def test_joined_entries_are_laid_out_as_gymnasium_flattens_them():
    space = spaces.Dict([("z", Box(0, 1, (2, 2))), ("a", spaces.Discrete(3, start=1))])
    env = sampled(space, join=True)
    seen = env.reset()["observation"][0]
    np.testing.assert_allclose(seen, spaces.flatten(space, first_copy(env).last))


def test_actions_in_the_unit_range_reach_the_envs_own_bounds():
    space = Box(np.array([[30, -0.01, -np.inf]]), np.array([[1000, 0.01, 5]]), dtype=np.float64)
    env = sampled(actions=space)
    assert env.action_spec_unbatched.space.high.tolist() == [1, 1, 5]
    for given, taken in (([0, 0.5, -70], [515, 0.005, -70]), ([-3, 1, 9], [30, 0.01, 5])):
        env.step(env.reset().set("action", torch.tensor([given], dtype=torch.float32)))
        np.testing.assert_allclose(first_copy(env).action, [taken], rtol=1e-6)


@pytest.mark.parametrize("joint", [False, True])
def test_a_box_of_integers_is_a_set_of_choices(joint):
    env = sampled(actions=Box(-1, 1, (2,), np.int32), joint_actions=joint)
    env.step(env.reset().set("action", torch.tensor([2] if joint else [[0, 2]])))
    assert first_copy(env).action.tolist() == [-1, 1]


@pytest.mark.parametrize("source", ["info", "method", "entry"])
def test_random_play_keeps_to_a_mask_wherever_it_is(source):
    rollout = play(env := room(mask=source), 100)
    place = (4 * rollout["observation"][..., :2]).round().long()
    legal = ((place.unsqueeze(-2) + torch.tensor(own_envs.MOVES) - 2).abs() <= 2).all(-1)
    assert rollout["action_mask"].equal(legal) and not legal.all()
    assert "masked by" in env.describe()[-1]


def test_a_mask_for_several_choices_allows_the_combinations_of_legal_ones():
    class Masked(gymnasium.Wrapper):
        def action_masks(self):
            return np.int8([0, 1]), np.int8([1, 0, 1])

    kwargs = {"actions": spaces.MultiDiscrete([2, 3])}
    joint, apart = (
        UserEnv(GymSimulators("Sampled-v0", kwargs=kwargs, wrappers=[Masked]), joint_actions=x)
        for x in (True, False)
    )
    assert joint.reset()["action_mask"].int().tolist() == [[0, 0, 0, 1, 0, 1]]
    assert set(map(tuple, play(apart)["action"][0].tolist())) == {(1, 0), (1, 2)}


def test_a_batch_of_tasks_pads_its_masks():
    tasks = {"room": room(1, mask="info"), "cart": UserEnv(GymSimulators("CartPole-v1"))}
    masks = play(TaskBatch(tasks), 60)["action_mask"]
    assert masks[1].int().unique(dim=0).tolist() == [[1, 1, 0, 0]] and not masks[0].all()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda o, r, *x: (o * np.nan, r, *x),
            r"episode 0, step 3: the observation is nan at \[0\]",
        ),
        (lambda o, r, *x: (o, 1e99, *x), "Env 0, episode 0, step 3: the reward is inf"),
        (lambda o, r, *x: (o[:2], r, *x), r"has the shape \[2\], but its space is Box"),
        (lambda o, r, *x: (None, r, *x), "the observation has the shape"),
        (lambda o, r, *x: (o, [1, 2], *x), r"the reward is \[1, 2\], but it must be one number"),
        (lambda o, r, *x: (o, r, False, {}), r"step\(\) must return"),
        (lambda *x: None, r"step\(\) must return"),
        (lambda *x: (*x[:4], None), "gave None as info"),
        (lambda o, *x: (torch.ones(3, requires_grad=True), *x), "the observation cannot be read"),
        (lambda *x: (*x[:4], {"action_mask": [1, 1, 0]}), r"reset\(\) must give it too"),
    ],
)
def test_a_bad_step_is_named_where_the_env_enters(spoil, message):
    with pytest.raises(EnvError, match=message):
        play(sampled(spoil=spoil))


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (spaces.Discrete(3), 3, "step 3: the observation is 3, but it must be within its space"),
        (Box(0, 255, (5, 5), np.uint8), np.full((5, 5), 0.5), "holds 0.5, but its space is"),
        (
            Box(0, 1, (8, 8, 1), np.uint8),
            np.full((8, 8, 1), 3),
            r"is 3 at \[0, 0, 0\], but it must",
        ),
        (spaces.Dict(a=spaces.Discrete(2)), {"b": 1}, "'a' cannot be read"),
    ],
)
def test_a_value_outside_its_space_is_refused(space, value, message):
    with pytest.raises(EnvError, match=message):
        play(sampled(space, spoil=lambda _, *rest: (value, *rest)))


def test_careless_types_are_converted():
    def careless(seen, *_):
        return [seen.tolist()], np.array([2]), np.array([False]), 0, {"n": None}

    step = play(sampled(spoil=careless), 3)[0, 2]["next"]
    assert step["reward"] == 2 and step["observation"].shape == (3,) and not step["done"]


def test_random_play_is_finite_where_an_action_lacks_a_bound():
    most = np.finfo(np.float32).max
    low, high = np.float32([-np.inf, 2, -most, -5]), np.float32([np.inf, np.inf, -2, 5])
    actions = play(sampled(actions=Box(low, high)), 200)["action"][0]
    assert actions.abs().max() < 8 and (actions.std(0) > 0.4).all()
    assert actions[:, 1].min() >= 2 and actions[:, 2].max() <= -2


@pytest.mark.parametrize("name", ["_id", "", "names", "batch_size", "self", "cls", "data_cls"])
def test_an_entry_may_have_any_name(name):
    env = sampled(spaces.Dict({name: spaces.Discrete(3), "position": Box(0, 1, (2,))}))
    batch = next(iter(Collector(env, None, frames_per_batch=4)))
    assert len(batch["observation"].keys()) == 2


def test_copies_that_share_an_array_keep_their_own_observations():
    shared, rows = np.zeros(3, np.float32), iter(range(3))

    def write(_, *rest):
        shared[:] = next(rows) / 4
        return shared, *rest

    env = UserEnv(GymSimulators("Sampled-v0", 3, kwargs={"spoil": write}))
    assert play(env, 3)["next", "observation"][:, 2, 0].tolist() == [0, 0.25, 0.5]


def test_narrow_integers_keep_their_values_and_their_dtype():
    env = sampled(spaces.Discrete(256), spaces.Discrete(3, dtype=np.uint8))
    assert play(env, 50)["observation"].max() > 127 and first_copy(env).action.dtype == np.uint8
    with pytest.raises(ValueError, match="too many to embed"):
        sampled(spaces.Discrete(10**9))


@pytest.mark.parametrize(
    ("wrappers", "shape", "most"),
    [
        (lambda own: [lambda x: own.ViewSizeWrapper(x, 5)], (5, 5, 3), 10),
        (lambda own: [own.OneHotPartialObsWrapper], (20, 7, 7), 255),
        (lambda own: [own.ImgObsWrapper, lambda x: FrameStackObservation(x, 4)], (7, 7, 12), 10),
    ],
)
def test_minigrids_wrappers_keep_their_codes_apart(wrappers, shape, most):
    own = pytest.importorskip("minigrid.wrappers")
    env = UserEnv(GymSimulators("MiniGrid-Empty-5x5-v0", wrappers=wrappers(own)))
    seen, spec = play(env)["observation"], spec_of(env)
    spec = spec["image"] if isinstance(spec, Composite) else spec
    assert spec.shape == shape and spec.space.high.max() == most
    assert (seen if torch.is_tensor(seen) else seen["image"]).max() >= 0.8 * most


def test_the_newest_of_stacked_masks_counts():
    wrappers = [lambda env: FrameStackObservation(env, 3)]
    env = UserEnv(GymSimulators("Room-v0", 2, kwargs={"mask": "entry"}, wrappers=wrappers))
    steps = play(env, 60)
    assert steps["action_mask"].gather(-1, steps["action"].unsqueeze(-1)).all()


def test_copies_in_processes_give_the_same_steps():
    rollouts = []
    for asynchronous in (False, True):
        torch.manual_seed(0)
        rollouts.append(play(env := room(camera=True, mask="info", asynchronous=asynchronous), 30))
        env.close()
    assert (rollouts[0] == rollouts[1]).all()
    assert not any(copy.process.is_alive() for copy in env.simulators.copies)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda *_: 1 / 0, ZeroDivisionError, "(?s)division by zero.*Traceback"),
        (lambda *x: (*x[:4], None), EnvError, "gave None as info, but it must be a dict.$"),
        (lambda *_: os._exit(1), EnvError, "A copy of the env ended the process"),
    ],
)
def test_a_copy_in_a_process_passes_its_failure_on(spoil, error, message):
    env = UserEnv(GymSimulators("Sampled-v0", 2, kwargs={"spoil": spoil}, asynchronous=True))
    with pytest.raises(error, match=message):
        play(env)
    env.close()


def test_a_torchrl_env_is_played_as_it_is():
    env = UserEnv(TorchRLSimulators(own_envs.Line, 2, kwargs={"prize": 7}, max_steps=5))
    assert env.describe() == [
        "body.place: vector [1] of float64",
        "label: left out, as it is not a tensor",
        "action: 2 choices, masked by the entry 'action_mask'",
    ]
    rollout = play(env, 60)
    after = rollout["next"]
    assert after["observation"].equal(
        rollout["observation"] + 200 * rollout["action"][..., None] - 100
    )
    assert after["terminated"].equal(after["observation"] == 300) and after["truncated"].any()
    assert after["reward"].equal(7 * after["terminated"].float())
    assert (rollout["observation"][:, 1:][after["done"][:, :-1]] == 0).all()


@pytest.mark.parametrize(
    ("kind", "kwargs"),
    [(PendulumEnv, {}), (Labyrinth, {"size": 2}), (GymEnv, {"env_name": "CartPole-v1"})],
)
def test_stateless_batched_and_wrapped_torchrl_envs_restart_one_by_one(kind, kwargs):
    env = UserEnv(TorchRLSimulators(kind, 3, kwargs=kwargs, max_steps=30), join=True)
    check_env_specs(env)
    state = env.step_mdp(env.rand_step(env.reset()))
    again = env.reset(state.clone().set("_reset", torch.tensor([[False], [True], [False]])))
    kept = env._restart(torch.zeros(3, dtype=torch.bool))["observation"]
    assert kept[::2].equal(state["observation"][::2]) and kept.equal(again["observation"])
    assert play(env, 31)["next", "done"].any(1).all()


def test_no_illegal_action_is_bootstrapped_from():
    env = room(8, mask="info").append_transform(AgentMemory(4))
    feedforward = QNetwork(FlatEncoder((4,)), 4, [], action_mask_key="action_mask")
    recurrent = RecurrentQNetwork(
        FlatEncoder((4,)), 4, hidden_size=4, action_mask_key="action_mask"
    )
    for weight in [*feedforward.parameters(), *recurrent.parameters()]:
        weight.data.zero_()
    # The first action is worth 6 everywhere, and the others -2.
    for layer in (feedforward.head[-1], recurrent.advantage[-1]):
        layer.bias.data.copy_(torch.tensor([6.0, -2, -2, -2]))
    steps = play(env, 60).reshape(-1, 1)
    steps = steps[~steps["next", "terminated"].flatten()]
    best = torch.where(steps["next", "action_mask"][..., 0], 6.0, -2.0)
    expected = (0.5 * best - torch.where(steps["action"] == 0, 6.0, -2.0)).abs()
    assert len(best.unique()) == 2
    for loss in (
        NStepDQNLoss(feedforward, gamma=0.5),
        NStepDQNLoss(feedforward, gamma=0.5, double=False),
        R2D2Loss(recurrent, gamma=0.5, n_step=1, rescale=False),
    ):
        SoftUpdate(loss, tau=0.1)
        loss(batch := steps.clone())
        torch.testing.assert_close(batch["td_error"], expected)


def test_a_finished_copy_must_be_reset_before_it_steps_again():
    env = UserEnv(GymSimulators("CartPole-v1", num_envs=2, max_steps=1))
    step = env.step(env.rand_action(env.reset()))
    with pytest.raises(EnvError, match="Env 0: its episode has ended"):
        env.step(step.exclude("next"))
    assert env.step(env.rand_action(env.reset()))["next", "truncated"].all()
