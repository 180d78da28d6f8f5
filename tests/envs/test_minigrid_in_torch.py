"""MiniGrid in torch against the `minigrid` package, step for step."""

import copy
import functools
from collections import deque

import gymnasium
import numpy as np
import pytest
import torch
from minigrid.envs import EmptyEnv
from torchrl.envs import check_env_specs

from trl_explore.envs import MiniGrid
from trl_explore.envs.minigrid.backends import InEnvPool, InThePackage, envpool_tasks, make_task
from trl_explore.envs.minigrid.in_torch import InTorch, steps_in_torch
from trl_explore.envs.minigrid.rules import DROP, FORWARD, LEFT, PICK_UP, RIGHT, TOGGLE

pytestmark = pytest.mark.filterwarnings("ignore:.*out of date")

FIRST = ["DoorKey-5x5-v0", "KeyCorridorS3R1-v0", "ObstructedMaze-1Dlhb-v0", "LavaGapS5-v0"]
FIRST += ["MultiRoom-N2-S4-v0", "Empty-Random-5x5-v0", "Unlock-v0", "Playground-v0"]
NAMES = [x[9:] for x in gymnasium.registry if x.startswith("MiniGrid-") and "WFC" not in x]
OTHERS = ("Dynamic", "Fetch", "GoTo", "Memory", "PutNear", "RedBlue")
IN_TORCH = list(dict.fromkeys([*FIRST, *(x for x in NAMES if not x.startswith(OTHERS))]))


def both(name, num_envs, **options):
    backends = ("torch", "package")
    return [MiniGrid(f"MiniGrid-{name}", num_envs, seed=1, backend=x, **options) for x in backends]


def play(env, actions):
    plan = iter(actions)
    return env.rollout(
        len(actions), lambda td: td.set("action", next(plan)), break_when_any_done=False
    )


def random_actions(steps, num_envs):
    chances = torch.tensor([2.0, 2, 5, 2, 1, 3, 0.2])
    generator = torch.Generator().manual_seed(0)
    return chances.multinomial(steps * num_envs, True, generator=generator).view(steps, num_envs)


@pytest.mark.parametrize("name", IN_TORCH)
@pytest.mark.slow_except(name=FIRST)
def test_random_play_is_the_packages(name):
    ours, theirs = both(name, 6, max_steps=70)
    got, expected = (play(env, random_actions(220, 6)) for env in (ours, theirs))
    assert (got == expected).all() and got["next", "done"].sum() >= 18
    assert ours.place().equal(theirs.place()) and np.array_equal(ours.draw(), theirs.draw())


def solution(env):
    """Play one of the package's envs to its reward with a simple plan, and return the actions."""
    actions, ended, steps = [], [], [(1, 0), (0, 1), (-1, 0), (0, -1)]

    def do(*more):
        for action in more:
            actions.append(action)
            _, reward, terminated, truncated, _ = env.step(action)
            ended.extend([reward] * (terminated or truncated))

    def ways():
        """Return the shortest way to face each cell, in order of length."""
        start = (*map(int, env.agent_pos), int(env.agent_dir))
        paths, waiting, faced = {start: []}, deque([start]), {}
        while waiting:
            x, y, d = here = waiting.popleft()
            ahead = (x + steps[d][0], y + steps[d][1])
            faced.setdefault(ahead, paths[here])
            thing, moves = (
                env.grid.get(*ahead),
                {LEFT: (x, y, (d - 1) % 4), RIGHT: (x, y, (d + 1) % 4)},
            )
            if thing is None or (thing.can_overlap() and thing.type not in ("lava", "goal")):
                moves[FORWARD] = (*ahead, d)
            for action, there in moves.items():
                if there not in paths:
                    paths[there] = [*paths[here], action]
                    waiting.append(there)
        return faced

    def beside(place):
        near = [(place[0] + dx, place[1] + dy) for dx in (-1, 0, 1) for dy in (-1, 0, 1)]
        return [thing.type for at in near if (thing := env.grid.get(*at))]

    def empty_hands():
        free = [(x, path) for x, path in ways().items() if env.grid.get(*x) is None]
        spots = [path for x, path in free if set(beside(x)) <= {"wall"}] or [free[-1][1]]
        do(*spots[0], DROP)

    def job(place):
        thing, locks = env.grid.get(*place), [x for x in env.grid.grid if x and x.type == "door"]
        locked = [door.color for door in locks if door.is_locked]
        has = env.carrying.color if env.carrying and env.carrying.type == "key" else None
        if thing is None or thing is getattr(env, "obj", None) or thing.type == "goal":
            return thing and (FORWARD if thing.type == "goal" else PICK_UP)
        if thing.type == "door":
            return (
                TOGGLE
                if not thing.is_open and (not thing.is_locked or has == thing.color)
                else None
            )
        is_wanted = thing.type == "key" and thing.color in locked and has not in locked
        blocks = thing.type == "ball" and "door" in beside(place) and thing not in moved
        return TOGGLE if thing.type == "box" else PICK_UP if is_wanted or blocks else None

    moved = []
    while not ended and (jobs := [(x, job(x)) for x in ways() if job(x) is not None]):
        place, action = jobs[0]
        if action == PICK_UP and env.carrying:
            empty_hands()
        do(*ways().get(place, []), action)
        moved.append(env.carrying)
    return actions if ended and ended[0] > 0 else None


@pytest.mark.parametrize(
    "name",
    [
        *("DoorKey-8x8-v0", "MultiRoom-N6-v0", "KeyCorridorS4R3-v0", "ObstructedMaze-2Dlhb-v1"),
        *("Unlock-v0", "UnlockPickup-v0", "BlockedUnlockPickup-v0", "LavaCrossingS9N2-v0"),
        *("DoorKey-16x16-v0", "KeyCorridorS6R3-v0", "ObstructedMaze-Full-v1", "FourRooms-v0"),
        *("LockedRoom-v0", "DistShift1-v0"),
    ],
)
@pytest.mark.slow_except(
    name=[
        "DoorKey-8x8-v0",
        "MultiRoom-N6-v0",
        "KeyCorridorS4R3-v0",
        "ObstructedMaze-2Dlhb-v1",
        "Unlock-v0",
        "UnlockPickup-v0",
        "BlockedUnlockPickup-v0",
        "LavaCrossingS9N2-v0",
    ]
)
def test_a_solution_is_played_and_rewarded_as_in_the_package(name):
    (ours, theirs), solved = both(name, 1), 0
    for seed in range(6):
        theirs.set_seed(seed)
        theirs.reset()
        if actions := solution(copy.deepcopy(theirs.backend._envs[0])):
            ours.set_seed(seed), theirs.set_seed(seed)
            got, expected = (play(env, torch.tensor(actions)[:, None]) for env in (ours, theirs))
            assert (got == expected).all() and got["next", "reward"][0, -1] > 0
            solved += 1
    assert solved == 6 if "MultiRoom" in name else solved >= 3


def test_its_layouts_are_those_of_a_plain_reset():
    env, plain = MiniGrid(task := "MiniGrid-KeyCorridorS3R3-v0", seed=0), gymnasium.make(task)
    for episode in range(1, 20):
        assert np.array_equal(env.reset()["observation"][0], plain.reset(seed=episode)[0]["image"])


def test_every_id_of_envpools_opens_even_if_the_package_has_dropped_it(monkeypatch):
    monkeypatch.delitem(gymnasium.registry, retired := "MiniGrid-Empty-6x6-v0")
    for task in set(envpool_tasks()) - set(gymnasium.registry):
        check_env_specs(env := MiniGrid(task, 2))
        assert isinstance(env.backend, InEnvPool)
    with pytest.raises(ValueError, match="MiniGrid has no task"):
        MiniGrid(retired, backend="package")


def test_any_other_task_goes_to_the_package():
    assert all(steps_in_torch(make_task(f"MiniGrid-{x}", None)) == (x in IN_TORCH) for x in NAMES)
    gymnasium.register("MyRoom-v0", type("MyRoom", (EmptyEnv,), {"_reward": lambda self: 5}))
    for task in ("MiniGrid-Dynamic-Obstacles-5x5-v0", "BabyAI-GoToRedBall-v0", "MyRoom-v0"):
        check_env_specs(env := MiniGrid(task, 2))
        assert isinstance(env.backend, InThePackage)
    assert isinstance(MiniGrid("MiniGrid-DoorKey-5x5-v0").backend, InTorch)
    with pytest.raises(ValueError, match="backend auto or package"):
        MiniGrid("MyRoom-v0", backend="torch")
    with pytest.raises(ValueError, match="not a plain MiniGridEnv"):
        MiniGrid("CartPole-v1")


@pytest.mark.parametrize("name", ["DoorKey-5x5-v0", "Dynamic-Obstacles-6x6-v0"])
def test_a_restored_env_goes_on_alike(name):
    make = functools.partial(MiniGrid, f"MiniGrid-{name}", 3, max_steps=12, noise=0.1)
    first, second, actions = make(seed=0), make(seed=5), random_actions(60, 3) % 3

    def go_on(env, step):
        for action in actions[20:]:
            after, step = env.step_and_maybe_reset(step.set("action", action))
            yield after["next", "observation"]

    step = first.step_mdp(play(first, actions[:20])[:, -1])
    assert second.restore(first.snapshot())
    assert all(map(torch.equal, go_on(first, step.clone()), go_on(second, step.clone())))


def test_noise_is_added_to_the_codes_afresh_at_every_step():
    clean, noisy = (MiniGrid("MiniGrid-DoorKey-5x5-v0", 8, seed=0, noise=x) for x in (0, 0.1))
    check_env_specs(copy.deepcopy(noisy))
    seen = [play(env, random_actions(30, 8))["observation"] for env in (clean, noisy)]
    noise = seen[1] - seen[0]
    assert noise.std(1).mean() == pytest.approx(0.1, rel=0.03) and noise.mean().abs() < 2e-3


@pytest.mark.parametrize("backend", ["torch", "package"])
def test_stagger_cuts_only_the_first_episodes_short(backend):
    env = MiniGrid("MiniGrid-Empty-5x5-v0", 4, max_steps=8, stagger=True, backend=backend)
    truncated = play(env, torch.full((16, 4), LEFT))["next", "truncated"].squeeze(2)
    ends = [(row.nonzero().flatten() + 1).tolist() for row in truncated]
    assert ends == [[8, 16], [6, 14], [4, 12], [2, 10]]


def test_envpool_is_still_a_choice():
    env = MiniGrid("MiniGrid-Empty-5x5-v0", max_steps=5, backend="envpool")
    steps = play(env, torch.tensor([[2], [2], [1], [2], [2]]))
    assert steps["next", "terminated"].flatten().tolist() == [False] * 4 + [True]
    assert env.snapshot() is None and env.draw().ndim == 3


def test_a_step_and_its_view_are_one_graph():
    env = MiniGrid("MiniGrid-ObstructedMaze-1Dlhb-v0", 16, seed=0)
    env.reset()
    rules, state = env.backend.rules, env.backend.state

    def step(state, action):
        state, *outcome = rules.step(state, action)
        return state, rules.observe(state), *outcome

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for action in random_actions(30, 16):
        torch.testing.assert_close(compiled(state, action), after := step(state, action))
        state = after[0]
