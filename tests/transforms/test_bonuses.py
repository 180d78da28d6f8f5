"""Each bonus's own formula, against literal numbers."""

import itertools
import math

import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrl.envs import GymEnv

from tests.toy_envs import Noise
from trl_explore import transforms as T
from trl_explore.envs import GymVectorEnv, Labyrinth, SocialRoom
from trl_explore.modules import FlatEncoder, default_encoder
from trl_explore.objectives import IntrinsicLoss
from trl_explore.testing.contract import NoiseEnv
from trl_explore.transforms.bonuses.inspection import arguments_of
from trl_explore.transforms.bonuses.rnd import Distillation

RAW = ("next", "intrinsic_reward_raw")
LINE = spaces.Box(-9, 9, (1,))


def env_of(observations=LINE):
    return GymVectorEnv(SyncVectorEnv([lambda: Noise(observations, spaces.Discrete(4))]))


def walks(*rows):
    """Each row is a list of episodes, and each episode the observations that it passes."""
    steps = [
        [
            (a, b, t == 0, t == len(e) - 2)
            for e in row
            for t, (a, b) in enumerate(itertools.pairwise(e))
        ]
        for row in rows
    ]
    before, after, first, last = (
        torch.tensor([[s[i] for s in row] for row in steps]) for i in range(4)
    )
    shape = first.shape
    before, after = (x if x.ndim > 2 else x[..., None].float() for x in (before, after))
    values = {
        "observation": before,
        "action": torch.zeros(shape).long(),
        "is_init": first[..., None],
    }
    return TensorDict({**values, "next": {"observation": after, "done": last[..., None]}}, shape)


def raw(bonus, batch):
    return bonus(batch)[RAW].squeeze(-1)


def test_ride_counts_the_first_observation_and_clears_only_the_env_that_reset():
    bonus = T.RIDEReward.from_env(env_of(), encoder=FlatEncoder((1,)))
    batch, half = walks([[0, 1, 0, 1]], [[0, 1], [0, 1, 0]]), math.sqrt(0.5)
    expected = torch.tensor([[1, half, half], [1, 1, half]])
    assert_close(raw(bonus, batch.clone()), expected)
    assert_close(
        torch.cat([bonus.follow(step)[RAW] for step in batch.split(1, 1)], 1)[..., 0], expected
    )


def test_ride_trains_on_each_episodes_first_pair_and_never_across_a_reset():
    bonus = T.RIDEReward.from_env(env_of(), encoder=FlatEncoder((1,)), forward_weight=2.0)
    for weight in bonus.parameters():
        nn.init.zeros_(weight)
    losses = IntrinsicLoss(bonus, reduction="none")(walks([[0, 1, 2], [7, 3]]))
    assert losses["loss_ride_forward"].tolist() == [[2, 4, 6]]
    assert_close(losses["loss_ride_inverse"], torch.full((1, 3), 0.1 * math.log(4)))


def absolute_error(**options):
    """A predictor of zero for an identity target."""
    predictor = nn.Linear(1, 1)
    nn.init.zeros_(predictor.weight), nn.init.zeros_(predictor.bias)
    return Distillation(predictor, nn.Identity(), (1,), **{"whiten": False, **options})


def test_rnd_pays_the_error_on_the_next_observation():
    batch = walks([[9, 1, -3]])
    assert raw(T.RNDReward(absolute_error()), batch).tolist() == [[1, 9]]
    assert raw(T.RNDReward(absolute_error(), error="norm"), batch).tolist() == [[1, 3]]
    assert raw(T.RNDReward(absolute_error(whiten=True)), batch).tolist() == [[1, 1]]


def test_noveld_pays_the_gain_in_novelty_on_first_visits():
    batch = walks([[2, 4, 2, 4, 1, 3], [2, 4]])
    assert raw(T.NovelDReward(absolute_error()), batch).tolist() == [[3, 0, 0, 0, 2.5, 3]]


def test_e3b_on_one_hot_embeddings_is_an_inverse_count():
    env = env_of(spaces.MultiDiscrete([3]))
    bonus = T.E3BReward.from_env(env, encoder=FlatEncoder((1,), classes=3))
    expected = torch.tensor([[0, 1 / 0.1, 1 / 1.1, 1 / 2.1, 0]])  # First steps get nothing.
    assert_close(raw(bonus, walks([[0, 1, 2, 1, 1], [0, 1]])), expected)


def test_icms_forward_loss_leaves_the_encoder_to_the_inverse_loss():
    bonus = T.ICMReward.from_env(env_of())
    losses, weight = IntrinsicLoss(bonus)(walks([[0, 1, 2]])), next(bonus.encoder.parameters())
    assert torch.autograd.grad(losses["loss_icm_forward"], weight, allow_unused=True) == (None,)
    assert torch.autograd.grad(losses["loss_icm_inverse"], weight)[0].any()


def test_disagreement_is_the_members_variance_and_trains_them_all():
    bonus = T.DisagreementReward.from_env(env_of(), encoder=FlatEncoder((1,)), members=2)
    nn.init.zeros_(bonus.ensemble.weight)
    bonus.ensemble.bias.data = torch.tensor([1.0, 5.0]).view(2, 1, 1)
    assert raw(bonus, walks([[0, 2]])).item() == 4
    loss = IntrinsicLoss(bonus)(walks([[0, 2]]))["loss_disagreement"]
    assert loss == 5 and torch.autograd.grad(loss, bonus.ensemble.bias)[0].flatten().tolist() == [
        -1,
        3,
    ]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 1, 0.5**0.5, 1]),
        ({"exponent": 50, "coefficient": 0.25, "tanh": 0.6}, [0.14695, 0.14695, 0, 0.14695]),
        ({"lifelong": True, "exponent": 1}, [1, 1, 1 / 2, 1 / 3]),
        ({"keys": lambda seen: seen.abs() > 5, "exponent": 1}, [1, 1 / 2, 1 / 3, 1]),
        ({"resolution": 10, "exponent": 1}, [1, 1 / 2, 1 / 3, 1]),
    ],
)
def test_counts_skip_the_first_observation_and_follow_their_options(options, expected):
    scored = raw(T.EpisodicCountReward(**options), walks([[0, 1, 0, 1], [0, 1]]))
    assert scored[0].tolist() == pytest.approx(expected, abs=1e-5)


def test_cells_count_once_a_step_wherever_they_are():
    a, b, c = [1, 0], [1, 1], [2, 0]
    batch = walks([[[c, c, c], [a, a, b], [b, a, a], [c, a, c]]])
    assert_close(
        raw(T.EpisodicCountReward("cells", exponent=1), batch), torch.tensor([[2, 1, 4 / 3]])
    )


def test_a_lifelong_table_is_shared_by_envs_and_outlasts_resets():
    env = Labyrinth(2, num_envs=5, max_steps=4)
    bonus = T.EpisodicCountReward.from_env(env, lifelong=True, exponent=1, capacity=512)
    env = env.append_transform(bonus)
    rollouts = torch.cat([env.rollout(9, break_when_any_done=False) for _ in range(2)], 1)
    stream, seen, expected = rollouts["next", "observation"].transpose(0, 1).flatten(0, 1), [], []
    for view in stream.tolist():
        seen.append(view)
        expected.append(1 / seen.count(view))
    assert rollouts[RAW].transpose(0, 1).flatten().tolist() == pytest.approx(expected)
    bonus.reset_networks()
    assert_close(bonus.clone().follow(rollouts.clone())[RAW], rollouts[RAW])


def test_silence_is_an_utterance_too():
    env = SocialRoom()
    env = env.append_transform(T.EpisodicCountReward.from_env(env, keys="utterance", exponent=1))
    assert_close(env.rollout(3)[RAW].flatten(), torch.tensor([1, 1 / 2, 1 / 3]))


@pytest.mark.parametrize(
    "kind",
    [
        T.RNDReward,
        T.ICMReward,
        T.DisagreementReward,
        T.NovelDReward,
        T.LatentWorldModelReward,
        T.CPCReward,
    ],
)
def test_trained_on_half_of_a_grid_a_lifelong_bonus_prefers_the_other(kind):
    cells = torch.cartesian_prod(torch.arange(8), torch.arange(8)).repeat(4, 1)
    action, moves = (
        torch.arange(4).repeat_interleave(64),
        torch.tensor([[-1, 0], [1, 0], [0, -1], [0, 1]]),
    )
    after = {"observation": (cells + moves[action]).clamp(0, 7), "done": torch.ones(256, 1).bool()}
    steps = TensorDict({"observation": cells, "action": action, "next": after}, [256])
    left, right = (steps[side] for side in (cells[:, 0] < 3, cells[:, 0] > 4))
    bonus = kind.from_env(env_of(spaces.MultiDiscrete([8, 8])), start_state="initial")
    loss, optimizer = IntrinsicLoss(bonus), torch.optim.Adam(bonus.parameters(), lr=3e-3)
    for _ in range(300):
        optimizer.zero_grad()
        sum(loss(left).values()).backward()
        optimizer.step()
    assert raw(bonus, right).mean() > 3 * raw(bonus, left).mean()


def test_small_codes_are_never_divided_by_255():
    for high, features in ((9, 7 * 7 * 30), (255, 7 * 7 * 3)):
        spec = env_of(spaces.Box(0, high, (7, 7, 3), "uint8")).full_observation_spec_unbatched
        encoded = default_encoder(spec["observation"], 32)(torch.ones(7, 7, 3).byte())
        assert encoded.shape == (features,) and encoded.max() == 1


def test_what_a_bonus_cannot_read_is_refused_with_the_keys_there_are():
    env = GymEnv("CartPole-v1")
    with pytest.raises(KeyError, match=r"no 'utterance'.*\['observation'\]"):
        env.append_transform(T.EpisodicCountReward("utterance"))
    with pytest.raises(KeyError, match=r"reads 'peer_action', but the keys are \['observation'\]"):
        T.SocialInfluenceReward.from_env(env)
    with pytest.raises(ValueError, match="keys='cells' needs a grid"):
        T.EpisodicCountReward.from_env(env, keys="cells")


def test_cpc_pays_the_cosine_distance_of_its_prediction_whatever_else_is_in_the_batch():
    plane = env_of(spaces.Box(-9, 9, (2,)))
    bonus = T.CPCReward.from_env(plane, encoder=FlatEncoder((2,)), start_state="initial")
    nn.init.zeros_(bonus.predictor.head.weight)
    bonus.predictor.head.bias.data = torch.tensor([2.0, 0.0])
    batch = walks([[[9, 9], [3, 0], [0, 1], [-1, 0]]])
    assert_close(raw(bonus, batch), torch.tensor([[0.0, 1.0, 2.0]]))
    losses = IntrinsicLoss(bonus, reduction="none")(batch)["loss_cpc"]
    assert_close(losses, -torch.tensor([[10.0, 0.0, -10.0]]).log_softmax(-1))


class Spread(T.IntrinsicReward):
    default_sizes = T.Sizes(embedding_size=6)

    def __init__(self, encoder, head, *, power=2, **options):
        super().__init__(**options)
        self.encoder, self.head, self.power = encoder, head, power

    @classmethod
    def from_sizes(cls, sized, *, outputs=3, **options):
        return cls(sized.encoder, nn.Linear(sized.width, outputs), **options)


def test_default_sizes_give_a_bonus_an_encoder_and_its_arguments():
    assert Spread.from_env(NoiseEnv()).head.in_features == 6
    bonus = Spread.from_env(NoiseEnv(), encoder=nn.Linear(4, 5), outputs=2, power=1)
    assert (bonus.head.weight.shape, bonus.power) == ((2, 5), 1)
    defaults = {name: x.default for name, x in arguments_of(Spread).items()}
    assert {"embedding_size": 6, "outputs": 3, "power": 2, "scale": 1}.items() <= defaults.items()
    assert "head" not in defaults


def test_a_subclass_with_its_own_from_env_is_not_offered_its_parents_sizes():
    class Own(Spread):
        @classmethod
        def from_env(cls, env, **options):
            return cls(nn.Identity(), nn.Identity(), **options)

    assert "power" in arguments_of(Own) and "hidden_size" not in arguments_of(Own)
