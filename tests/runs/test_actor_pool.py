"""The pool's logic, on actors that are threads. `tests/recipes/test_actors.py` has real ones."""

import threading
import time
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from trl_explore.data import SequenceReplayBuffer
from trl_explore.envs import Labyrinth
from trl_explore.runs import RunError
from trl_explore.runs.actors.engines import Engine, ray_session
from trl_explore.runs.actors.pool import ActorPool
from trl_explore.runs.actors.worker import Acting, ActorCollector
from trl_explore.runs.errors import ActorsFailed
from trl_explore.transforms import AgentMemory


class Stamp(nn.Module):
    """Walks in circles, and stamps each step with the weights that it has."""

    def __init__(self, envs):
        super().__init__()
        self.register_buffer("version", torch.zeros(()))
        self.register_buffer("ladder", torch.arange(envs).float())
        self.steps = 0

    def forward(self, step):
        self.steps += 1
        step["action"] = torch.full(step.shape, self.steps % 4)
        step["version"] = self.version.expand(step.shape).clone()
        return step.set("ladder", self.ladder.clone())


def build(envs, seed):
    policy = Stamp(envs)
    env = Labyrinth(num_envs=envs, seed=seed, max_steps=7).append_transform(AgentMemory(1))
    return Acting(env, policy, policy)


class Threads(Engine):
    """`before(row, turn, killed)` runs ahead of each turn of the actor that begins at `row`."""

    def __init__(self, before=lambda *_: None):
        self.closed = []
        self.before, self.turns, self.seeds, self.made = before, {}, [], []

    def session(self, actors):
        return nullcontext()

    def blank(self):
        self.made.append(type("Handle", (), {"killed": threading.Event()})())
        return self.made[-1]

    def start(self, handle, assignment):
        self.seeds.append(assignment.seed)
        collector, row = ActorCollector(assignment), assignment.rows.start

        def call(method, arguments=None):
            if method == "env.close":
                return self.closed.append(row)
            self.turns[row] = self.turns.get(row, 0) + 1
            self.before(row, self.turns[row], handle.killed)
            return [getattr(collector, method)(*arguments[0])]

        handle.map_fn = call

    def kill(self, handle):
        if handle is not None:
            handle.killed.set()


def pool_of(engine, learner=None, **options):
    sizes = {"actors": 2, "num_envs": 5, "steps": 3, "total_frames": 90} | options
    return ActorPool(engine, build, learner or Stamp(5), **sizes)


def fails_at(*turns):
    def before(row, turn, killed):
        if row == 2 and turn in turns:
            raise OSError("the simulator crashed")

    return Threads(before)


def test_rows_are_the_same_whichever_actor_is_late_and_replay_takes_them():
    def late(slow):
        return torch.cat(
            list(pool_of(Threads(lambda row, *_: time.sleep(0.02 * (row == slow))), queue=3)), 1
        )

    steps = late(0)
    assert steps.shape == (5, 18) and (steps == late(2)).all()
    assert steps["ladder"][:, 0].tolist() == [0, 1, 2, 3, 4]
    buffer = SequenceReplayBuffer(100, unroll=3)  # It refuses steps that do not follow on.
    assert len(buffer.extend(steps)) == 30


@pytest.mark.parametrize(
    ("queue", "every", "versions"),
    [(0, 1, [0, 1, 2, 3, 4, 5]), (2, 1, [0, 0, 0, 1, 2, 3]), (1, 2, [0, 0, 1, 1, 3, 3])],
)
def test_weights_lag_by_the_queue_which_is_bounded_and_their_age_is_told(queue, every, versions):
    learner, engine = Stamp(5), Threads()
    pool = pool_of(engine, learner, queue=queue, sync_every=every)
    pool.clock = lambda: int(learner.version)
    for turn, rollout in enumerate(pool):
        assert (rollout["version"] == versions[turn]).all()
        assert pool.figures["weights_age"] == turn - versions[turn]
        time.sleep(0.03)
        assert max(engine.turns.values()) <= turn + 1 + queue
        learner.version += 1
    assert engine.turns == {0: 6, 2: 6} and sorted(engine.closed) == [0, 2]


def test_a_replacement_has_the_weights_a_new_seed_and_new_episodes():
    learner, engine = Stamp(5), fails_at(3)
    learner.version += 9
    pool = pool_of(engine, learner, queue=2, sync_every=100)
    buffer, cut = SequenceReplayBuffer(100, unroll=3), []
    for rollout in pool:
        buffer.extend(rollout)
        cut.append(pool.restarted_rows)
        assert (rollout["version"] == 9).all() and rollout["is_init"][cut[-1], 0].all()
    assert cut == [[], [], [2, 3, 4], [], [], []] and len(set(engine.seeds)) == 3
    # The second turn's windows. The cut episodes end there, as at a time limit.
    assert buffer[5:10]["next", "truncated"][:, -1, 0].tolist() == [False] * 2 + [True] * 3


def test_a_silent_actor_is_killed_and_replaced(capsys):
    def hang(row, turn, killed):
        if (row, turn) == (0, 2) and killed.wait(60):
            raise EOFError

    assert len(list(pool_of(Threads(hang), timeout=2))) == 6
    assert "it sent nothing for collector.timeout=2 seconds" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("turns", "message"),
    [([1], "Actor 1 could not start: .*crashed"), ([2, 4], "max_restarts is used up: .*crashed")],
)
def test_it_gives_up_with_the_cause_and_stops_every_actor(turns, message):
    engine = fails_at(*turns)
    with pytest.raises(ActorsFailed, match=message):
        list(pool_of(engine, queue=2, max_restarts=1))
    assert all(handle.killed.is_set() for handle in engine.made)
    assert not [x for x in threading.enumerate() if x.name.startswith("actor-")]


def test_a_resumed_pool_collects_what_is_left_from_other_seeds():
    first, second = Threads(), Threads()
    list(pool_of(first))
    pool = pool_of(second)
    pool.load_state_dict({"frames": 60})
    assert len(list(pool)) == 2 and not set(first.seeds) & set(second.seeds)
    assert not list(pool)


def test_a_private_ray_is_refused_on_a_version_whose_start_up_is_untested(monkeypatch):
    ray = pytest.importorskip("ray")
    monkeypatch.setattr(ray, "__version__", "2.99.0")
    monkeypatch.setattr(ray, "init", None)
    with pytest.raises(RunError, match=r"Ray 2.99.0.*collector.address"), ray_session(None, 1):
        pass
