import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.envs import check_env_specs

from trl_explore.envs import Atari
from trl_explore.runs.metrics import EpisodeTally, reward_and_end
from trl_explore.transforms import MixRewards


def play(env, actions):
    script = iter(actions.T)
    policy = TensorDictModule(lambda: next(script), in_keys=[], out_keys=["action"])
    return env.rollout(actions.shape[1], policy, break_when_any_done=False)


def test_specs_match_and_names_are_taken_in_any_spelling():
    for name in ("MsPacman", "ms_pacman", "ALE/MsPacman-v5", "MsPacmanNoFrameskip-v4"):
        env = Atari(name, 2)
        assert env.action_spec.n == 9
    check_env_specs(env)


def test_an_unknown_or_two_player_game_is_refused():
    with pytest.raises(ValueError, match=r"no game 'Frostbyte'. Try Frostbite"):
        Atari("Frostbyte")
    with pytest.raises(ValueError, match="one player"):
        Atari("Warlords")


def test_one_games_end_leaves_the_other_undisturbed():
    actions = torch.zeros(2, 250, dtype=torch.long)
    actions[1] = torch.randint(2, 4, (250,))  # Never serves, so never loses.
    calm = play(Atari("Breakout", 2, seed=0), actions)
    actions[0] = 1  # Serves and never moves.
    losing = play(Atari("Breakout", 2, seed=0), actions)
    assert losing["next", "game_over"][0].any() and not calm["next", "done"].any()
    assert (losing[1] == calm[1]).all()


def test_the_score_is_the_raw_whole_games_whatever_the_learner_sees():
    actions = torch.randint(6, (2, 900))
    plain = play(Atari("SpaceInvaders", 2, seed=0), actions)
    env = Atari("SpaceInvaders", 2, episodic_life=True, seed=0)
    steps = play(env.append_transform(MixRewards(["reward"], clip_streams={"reward": 1})), actions)
    assert torch.equal(steps["observation"], plain["observation"])
    assert torch.equal(steps["next", "game_over"], plain["next", "done"])
    assert steps["next", "terminated"].sum() >= 3 * plain["next", "done"].sum() > 0
    assert steps["next", "total_reward"].max() == 1 < steps["next", "reward"].max()
    end = int(plain["next", "done"][0].nonzero()[0, 0]) + 1
    returns, lengths = EpisodeTally().add(*reward_and_end(steps))
    assert (returns[0], lengths[0]) == (plain["next", "reward"][0, :end].sum(), end)


def test_the_time_limit_truncates_with_the_true_last_frame():
    up = torch.ones(1, 12, dtype=torch.long)
    cut, whole = (play(Atari("Freeway", max_steps=limit, seed=0), up)[0] for limit in (10, 100))
    assert cut["next", "truncated"].flatten().tolist() == [t == 9 for t in range(12)]
    assert not cut["next", "terminated"].any()
    assert torch.equal(cut["next", "observation"][9], whole["next", "observation"][9])


def test_a_plain_reset_after_a_lost_life_begins_a_new_game():
    env = Atari("Breakout", episodic_life=True, seed=0)
    steps = env.rollout(500)
    assert steps["next", "terminated"].any() and not steps["next", "game_over"].any()
    assert not torch.equal(env.reset()["observation"], steps["next", "observation"][:, -1])


@pytest.mark.parametrize("full_size", [False, True])
def test_consoles_that_show_their_ram_give_the_frames_that_ale_does(full_size):
    # Breakout stands still until the ball is served, so the no-ops make no difference.
    games = [Atari("Breakout", full_size=full_size, ram=ram) for ram in (False, True)]
    ale, ours = (
        game.rollout(12, lambda td: td.set("action", torch.tensor([2])))["next", "observation"]
        for game in games
    )
    assert ours.shape[-2:] == ((210, 160) if full_size else (84, 84))
    assert (ale.int() - ours).abs().max() <= 1 and not ours[0, 0].equal(ours[0, -1])
    assert games[1].info["ram"][0, 72] > 180  # The paddle has reached the right wall.
