import pytest
import torch
from torchrl.envs import Compose, StepCounter, TransformedEnv, check_env_specs

from trl_explore.envs import Labyrinth
from trl_explore.envs.tasks.labyrinth import carve_mazes
from trl_explore.modules import FlatEncoder, RecurrentQActor, RecurrentQNetwork
from trl_explore.runs import evaluate
from trl_explore.transforms import AgentMemory, LatentWorldModelReward, MixRewards

MOVES = [(0, -1), (1, 0), (0, 1), (-1, 0)]


@pytest.mark.parametrize("size", [2, 3, 5])
def test_every_maze_is_perfect(size):
    for maze in carve_mazes(30, size, torch.Generator().manual_seed(0)).view(-1, size, size, 4):
        assert maze.sum() == 2 * (size * size - 1)
        reached, frontier = {(0, 0)}, [(0, 0)]
        for row, column in frontier:
            for direction, (down, across) in enumerate(MOVES):
                there = (row + down, column + across)
                if maze[row, column, direction]:
                    assert min(there) >= 0 and maze[there][(direction + 2) % 4]
                    frontier += [] if there in reached else [there]
                    reached.add(there)
        assert len(reached) == size * size


def test_steps_follow_the_rules():
    env = Labyrinth(3, max_steps=150)
    check_env_specs(env)
    endings = set()
    for _ in range(12):
        state = env.reset()
        maze, place = env.openings[0].view(3, 3, 4).clone(), divmod(int(env.position), 3)
        visited = {place}
        for step in env.rollout(200, auto_reset=False, tensordict=state)[0]:
            assert torch.equal(step["observation"], maze[place].float())
            if maze[place][step["action"]]:
                down, across = MOVES[step["action"]]
                place = (place[0] + down, place[1] + across)
            visited.add(place)
            assert step["next", "reward"] == -1
            assert step["next", "terminated"] == (len(visited) == 9)
        assert step["next", "truncated"] == (len(visited) < 9)
        endings.add(len(visited) == 9)
    assert endings == {True, False}


def test_random_play_takes_as_long_as_published():
    env = Labyrinth(3, num_envs=2000)
    assert evaluate(env, env.rand_action, 2000).lengths.mean() == pytest.approx(158, rel=0.05)


def test_a_seed_fixes_the_mazes_while_envs_and_episodes_differ():
    first, second = Labyrinth(5, 8, seed=1), Labyrinth(5, 8)
    second.set_seed(1)
    mazes = []
    for _ in range(2):
        assert torch.equal(first.reset()["observation"], second.reset()["observation"])
        assert torch.equal(first.openings, second.openings)
        mazes += first.openings.flatten(1).tolist()
    assert len({tuple(maze) for maze in mazes}) == 16


def test_the_fast_step_and_reset_give_what_torchrls_does():
    rollouts = []
    for fast in (True, False):
        torch.manual_seed(0)
        env = Labyrinth(2, num_envs=5, max_steps=8)
        parts = Compose(LatentWorldModelReward.from_env(env), MixRewards(), AgentMemory(3))
        env = env.append_transform(parts) if fast else TransformedEnv(env, parts)
        env = env.append_transform(StepCounter(6, truncated_key="truncated"))
        actor = RecurrentQActor(RecurrentQNetwork(FlatEncoder((4,)), 4, hidden_size=3), 0.8)
        rollouts.append(env.rollout(40, actor, break_when_any_done=False))
    assert (rollouts[0] == rollouts[1]).all()


def test_a_paused_maze_stays_put_and_is_not_paid():
    env = Labyrinth(num_envs=2)
    state = env.reset()
    before = env.position.clone()
    state.update({"action": state["observation"].argmax(1), "_step": torch.tensor([True, False])})
    assert env.step(state)["next", "reward"].flatten().tolist() == [-1, 0]
    assert (env.position != before).tolist() == [True, False]
