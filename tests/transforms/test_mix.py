import pytest
from torch.testing import assert_close
from torchrl.envs import check_env_specs

from trl_explore.envs import Labyrinth
from trl_explore.transforms import LatentWorldModelReward, MixRewards


def test_two_bonuses_combine_on_an_env_and_on_a_batch():
    env = Labyrinth(num_envs=2)
    for name in ("first", "second"):
        env = env.append_transform(LatentWorldModelReward.from_env(env, out_key=name))
    mix = MixRewards(
        {"reward": 2, "first": 0.5, "second": -1}, "sum", clip_streams={"reward": 0.25}
    )
    env = env.append_transform(mix)
    check_env_specs(env)
    rollout = env.rollout(6)
    after = rollout["next"]
    assert after["reward"].eq(-1).all()
    assert_close(after["sum"], -0.5 + 0.5 * after["first"] - after["second"])
    mix.weights[0] = 0
    assert_close(mix(rollout)["next", "sum"], 0.5 * after["first"] - after["second"])


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="would overwrite"):
        MixRewards(out_key="reward")
    with pytest.raises(KeyError, match=r"reads 'intrinsic_reward'.*'reward'"):
        Labyrinth().append_transform(MixRewards()).rollout(2)
