import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from torch import nn
from torch.testing import assert_close
from torchrl.envs import GymEnv, ObservationNorm, StepCounter, check_env_specs

from tests.toy_envs import Noise
from trl_explore.data import SequenceReplayBuffer
from trl_explore.envs import GymVectorEnv
from trl_explore.objectives import CPCLoss
from trl_explore.transforms import CPCTransform, EmbeddingTransform, RNDReward

WRITTEN = ["embedding", "context", ("next", "embedding"), ("next", "context")]


def noise():
    make = [lambda: Noise(spaces.Box(-1, 1, (4,)), spaces.Discrete(3))] * 3
    return GymVectorEnv(SyncVectorEnv(make))


def cartpole():
    return GymEnv("CartPole-v1").append_transform(StepCounter(7))


def with_cpc(env):
    loss = CPCLoss.from_env(env, embedding_size=5, hidden_size=8)
    transform = CPCTransform(loss.encoder, loss.predictor)
    env = env.append_transform(transform)
    check_env_specs(env)
    return transform.clone(), env.rollout(24, break_when_any_done=False)


@pytest.mark.parametrize("make", [noise, cartpole])
def test_any_encoder_embeds_an_env_and_a_batch_alike_and_a_bonus_can_read_it(make):
    encoder = nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.5))
    env = make().append_transform(EmbeddingTransform(encoder))
    env = env.append_transform(RNDReward.from_env(env, observation_key="embedding"))
    check_env_specs(env)
    rollout = env.rollout(24, break_when_any_done=False)
    again = EmbeddingTransform(encoder.train())(rollout.exclude("embedding", WRITTEN[2]))
    for steps in (rollout, rollout["next"], again, again["next"]):
        assert_close(steps["embedding"], encoder[0](steps["observation"]))
        assert not steps["embedding"].requires_grad


@pytest.mark.parametrize("make", [noise, cartpole])
def test_a_batch_gets_the_contexts_that_the_env_gave_from_any_step_on(make):
    transform, rollout = with_cpc(make())
    done = rollout["next", "done"][..., :-1, 0]
    assert done.any() and rollout["context"][..., 1:, :].ne(0).any(-1).equal(~done)
    for batch in (rollout, rollout[..., 5:], rollout.flatten()[torch.randperm(24)]):
        again = transform(batch.exclude("embedding", *WRITTEN[2:]).clone())
        for key in WRITTEN:
            assert_close(again[key], batch[key], atol=1e-5, rtol=1e-4)


def test_on_a_buffer_it_goes_on_from_each_windows_stored_context():
    transform, rollout = with_cpc(noise())
    buffer = SequenceReplayBuffer(300, unroll=4, burn_in=2, state_keys=transform.state_keys)
    buffer.extend(rollout.set("expected", rollout["context"]))
    windows = buffer.append_transform(transform)[:]
    real = windows["collector", "mask"]
    assert_close(windows["context"][real], windows["expected"][real])


def test_a_missing_context_is_an_error_and_the_batch_path_compiles_whole():
    transform, rollout = with_cpc(noise())
    with pytest.raises(KeyError, match="needs its state 'context'"):
        transform(rollout.exclude(*WRITTEN))
    transform.start_state = "initial"
    compiled = torch.compile(transform, fullgraph=True, backend="aot_eager")
    assert_close(compiled(rollout.exclude(*WRITTEN))["context"], rollout["context"])


def test_it_refuses_to_precede_what_rewrites_the_observation():
    env = cartpole().append_transform(EmbeddingTransform(nn.Linear(4, 3)))
    with pytest.raises(ValueError, match="ObservationNorm rewrites"):
        env.append_transform(ObservationNorm(1.0, 2.0, in_keys=["observation"])).reset()
