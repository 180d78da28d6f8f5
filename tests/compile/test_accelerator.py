"""Compiled and graphed steps against eager ones. The CUDA cases are skipped without a GPU."""

import contextlib

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.testing import assert_close
from torchrl.envs import ExplorationType, exploration_type, set_exploration_type
from torchrl.objectives import SoftUpdate

from trl_explore.data import SequenceReplayBuffer
from trl_explore.envs import Labyrinth
from trl_explore.modules import ConvEncoder, FlatEncoder, RecurrentQActor, RecurrentQNetwork
from trl_explore.modules.r2d2 import MEMORY_KEYS
from trl_explore.objectives import IntrinsicLoss, R2D2Loss, WMSELoss
from trl_explore.runs import Accelerator, Optimizer
from trl_explore.transforms import AgentMemory, LatentWorldModelReward, MixRewards

cuda, slow = pytest.mark.cuda, pytest.mark.slow
ON_CUDA = [pytest.param("cuda", "torch", x, marks=cuda) for x in ("aot_eager", "inductor")]
MODES = [
    ("cpu", "traced", "aot_eager"),
    ("cpu", "torch", "aot_eager"),
    pytest.param("cpu", "torch", "inductor", marks=slow),
    *ON_CUDA,
]


@contextlib.contextmanager
def no_host_sync(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


class Agent:
    """The recipe's update in small, on batches that are the same for every copy."""

    def __init__(self, device, **options):
        torch.manual_seed(0)
        self.fast = Accelerator(torch.device(device), **options)
        env = Labyrinth(2, num_envs=4, max_steps=6, device=device)
        bonus = LatentWorldModelReward.from_env(env, hidden_size=8, clip=5.0)
        self.network = RecurrentQNetwork(FlatEncoder((4,)), 4, hidden_size=8).to(device)
        mix = MixRewards().to(device)
        self.env = env.append_transform(bonus).append_transform(AgentMemory(8))
        buffer = SequenceReplayBuffer(
            400,
            burn_in=2,
            unroll=4,
            lookahead=1,
            state_keys=[*MEMORY_KEYS, *bonus.state_keys],
            device=device,
        )
        buffer.extend(self.env.rollout(60, break_when_any_done=False))
        self.batches = [buffer.sample(6) for _ in range(8)]
        q_loss = R2D2Loss(self.network, burn_in=2, n_step=2, max_truncations=2)
        q_loss.set_keys(reward="total_reward")
        bonus_loss = IntrinsicLoss(bonus, burn_in=2, rescore=True)
        self.parts = torch.nn.ModuleList([q_loss, bonus_loss])

        def objective(batch):
            return bonus_loss(batch).update(q_loss(mix(batch))).set("td_error", batch["td_error"])

        rates = {self.network: 1e-2, bonus.predictor: 1e-2}
        self.optimizer = Optimizer(rates, eps=1e-3, max_grad_norm=1.0)
        self.update = self.fast.update(objective, self.optimizer, SoftUpdate(q_loss, tau=0.3).step)

    def tensors(self):
        state = self.parts.state_dict()
        return {name: value.clone() for name, value in state.items() if torch.is_tensor(value)}


@pytest.mark.parametrize(("device", "compiler", "backend"), MODES)
def test_the_update_agrees_with_eager_never_recompiles_and_sees_later_changes(
    device, compiler, backend
):
    eager, fast = Agent(device, compile=False), Agent(device, compiler=compiler, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for turn, batch in enumerate(eager.batches):
            for agent in (eager, fast):
                agent.optimizer.decay(1 / (1 + turn))
                with torch.no_grad():
                    agent.network.value[-1].bias += 0.1
                    agent.parts[1].bonus.scale *= 0.9
            expected = eager.update(batch)
            with no_host_sync(device if turn > 4 else "cpu"):
                actual = fast.update(batch)
            assert_close(actual.to_dict(), expected.to_dict(), rtol=2e-3, atol=2e-3)
            assert "td_error" not in batch
    assert_close(fast.tensors(), eager.tensors(), rtol=2e-3, atol=2e-3)
    assert fast.fast.graphs == 1
    assert fast.fast.compile_seconds > 0 == eager.fast.compile_seconds

    before = fast.network.gru.weight_hh.clone()
    fast.optimizer.decay(0.0)
    fast.update(batch)
    assert torch.equal(fast.network.gru.weight_hh, before)


@pytest.mark.parametrize("ends_by", ["update", "request"])
def test_a_policy_that_warms_up_is_compiled_only_once_that_ends(ends_by):
    agent = Agent("cpu", backend="eager", warm_up=True)
    policy = agent.fast.policy(actor := RecurrentQActor(agent.network, 0.0))
    start = agent.env.reset()
    expected = actor(start.clone())["next", "recurrent_state"].detach()
    assert_close(policy(start.clone())["next", "recurrent_state"], expected)
    assert not agent.fast.graphs

    agent.update(agent.batches[0]) if ends_by == "update" else agent.fast.end_warm_up()
    expected = actor(start.clone())["next", "recurrent_state"].detach()
    assert_close(policy(start.clone())["next", "recurrent_state"], expected)
    assert agent.fast.graphs == (2 if ends_by == "update" else 1)


@pytest.mark.parametrize("compiler", ["torch", "traced"])
def test_a_policy_that_is_compiled_after_its_warm_up_still_explores(compiler):
    fast = Accelerator(torch.device("cpu"), compiler=compiler, backend="eager", warm_up=True)
    scale = lambda x: x * (exploration_type() == ExplorationType.RANDOM)  # noqa: E731
    policy = fast.policy(TensorDictModule(scale, ["observation"], ["action"]))
    with set_exploration_type(ExplorationType.RANDOM):
        policy(TensorDict(observation=torch.ones(2)))
        fast.end_warm_up()
        assert policy(TensorDict(observation=torch.ones(2)))["action"].tolist() == [1, 1]
    assert fast.graphs == 1


@pytest.mark.parametrize(
    ("device", "compiler", "backend"), [MODES[0], pytest.param(*MODES[1], marks=slow), ON_CUDA[0]]
)
def test_bf16_stays_close_to_float32(device, compiler, backend):
    exact = Agent(device, compile=False)
    rough = Agent(device, bf16=True, compiler=compiler, backend=backend)
    for batch in exact.batches:
        expected, actual = exact.update(batch)["loss_q"], rough.update(batch)["loss_q"]
        assert actual.dtype == torch.float32 and actual != expected
        assert_close(actual, expected, rtol=0.2, atol=0)


@pytest.mark.parametrize(("device", "compiler", "backend"), MODES)
def test_the_encoder_update_draws_fresh_shifts(device, compiler, backend):
    encoder = ConvEncoder((1, 40, 40), 4).to(device)
    optimizer = Optimizer({encoder: 0.0}, eps=1e-8, max_grad_norm=1.0)
    accelerator = Accelerator(torch.device(device), compiler=compiler, backend=backend)
    update = accelerator.update(WMSELoss(encoder), optimizer)
    frames = torch.randint(256, (32, 1, 40, 40), dtype=torch.uint8, device=device)
    pairs = TensorDict(observation=frames, next={"observation": frames.clone()}, batch_size=[32])
    losses = [update(pairs)["loss_wmse"].item() for _ in range(6)]
    assert len(set(losses)) == 6 and all(0 < loss < 4 for loss in losses)


@cuda
def test_the_graphed_policy_agrees_with_eager_and_follows_epsilon_and_weights():
    agent = Agent("cuda")
    actor = RecurrentQActor(agent.network, 0.0)
    policy = agent.fast.policy(actor)
    steps = agent.env.rollout(8, actor, break_when_any_done=False).detach()
    for turn, step in enumerate(steps.unbind(1)):
        state = step.exclude("action", "next").clone()
        with no_host_sync("cuda" if turn > 4 else "cpu"):
            acted = policy(state)
        for key in actor.out_keys:
            assert_close(acted[key], step[key], rtol=1e-3, atol=1e-3)
    with torch.no_grad():
        agent.network.advantage[-1].bias[3] += 100
    assert policy(state)["action"].eq(3).all()
    actor.epsilon.fill_(1.0)
    assert len({tuple(policy(state)["action"].tolist()) for _ in range(10)}) > 5


@cuda
def test_replay_and_its_priorities_live_on_the_gpu():
    buffer = SequenceReplayBuffer(100, unroll=4, alpha=1.0, device="cuda")
    buffer.update_priority(buffer.extend(Labyrinth().rollout(8)), torch.tensor([1.0, 3.0]))
    index = buffer.sample(20_000)["index"]
    assert index.is_cuda and buffer.sampler.table.mass.is_cuda
    assert index.float().mean().item() == pytest.approx(0.75, abs=0.02)


def test_the_losses_read_nothing_back_and_make_no_tensor_on_the_default_device():
    agent = Agent("cpu", compile=False)
    q_loss, bonus_loss = agent.parts.to("meta")
    batch = agent.batches[0].to("meta")
    losses = bonus_loss(batch).update(q_loss(MixRewards().to("meta")(batch)))
    assert all(value.is_meta for value in losses.values())


def test_without_a_compiler_it_says_so_once_and_runs_eagerly(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    agent = Agent("cpu")
    losses = [agent.update(batch)["loss_q"] for batch in agent.batches]
    assert all(loss.isfinite() for loss in losses) and not agent.fast.compiles
    assert capsys.readouterr().err.count("C++ compiler (no-such-compiler) was not found") == 1
