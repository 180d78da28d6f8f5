import pytest
import torch

from trl_explore.runs import linear_probe, regression_probe

EPISODES = torch.arange(3000) // 100


def test_scores_are_averaged_within_categories_and_then_across_whatever_the_scale():
    points, noise = torch.randn(3000, 4), torch.randint(4, (3000,))
    sides = {name: 200 * (points[:, n] > 0).long() for n, name in enumerate("ab")}
    rare = (torch.arange(3000) % 10 == 0).long()  # 0.33 nats.
    labels = {"seen": sides | {"rare": rare}, "unseen": {"noise": noise}}
    result = linear_probe(1e-5 * points + 1e-3, labels, EPISODES, standardize=True)
    assert result.categories["seen"] > 0.97 and result.categories["unseen"] < 0.32
    assert result.f1 == pytest.approx(sum(result.categories.values()) / 2)
    assert linear_probe(1e-5 * points + 1e-3, labels, EPISODES).categories["seen"] < 0.7
    assert (result.dropped, result.test_frames) == (["rare"], 600)


def test_knowing_the_episode_is_of_no_use():
    label = torch.arange(30).remainder(10)[EPISODES]
    assert linear_probe(torch.eye(30)[EPISODES], {"all": {"label": label}}, EPISODES).f1 < 0.2


def test_test_frames_that_occur_elsewhere_are_dropped():
    points, ids = torch.randn(3000, 2), torch.arange(3000)
    labels = {"all": {"side": (points[:, 0] > 0).long()}}
    ids[ids % 100 < 40] = -1
    assert linear_probe(points, labels, EPISODES, frame_ids=ids).test_frames == 360
    with pytest.raises(ValueError, match="Every test frame"):
        linear_probe(points, labels, EPISODES, frame_ids=0 * ids)


@pytest.mark.parametrize(
    ("labels", "episodes", "message"),
    [
        ({"all": {"x": torch.rand(3000)}}, EPISODES, "x must be 3000 integers"),
        ({"x": EPISODES}, EPISODES, "must map the names of variables"),
        ({"all": {"x": EPISODES}}, EPISODES // 20, "needs 3 or more, but got 2"),
        ({"all": {"x": 0 * EPISODES}}, EPISODES, "No variable has an entropy"),
    ],
)
def test_a_mistake_is_refused(labels, episodes, message):
    with pytest.raises(ValueError, match=message):
        linear_probe(torch.randn(3000, 2), labels, episodes)


def test_regression_reads_a_smooth_position_that_the_classifier_cannot():
    x, other = torch.randint(100, (2, 3000))
    noise = torch.randn(3000)
    features = 1e-4 * torch.stack([x + 3 * noise, -x - 3 * noise, torch.zeros(3000)], 1)
    labels = {"agent": {"x": x, "other": other, "still": torch.zeros_like(x)}}
    scores = regression_probe(features, labels, EPISODES)["agent"]
    assert scores == pytest.approx({"x": 1 - 9 / (833 + 9), "other": 0}, abs=0.02)
    only_x = {"agent": {"x": x}}
    assert linear_probe(features, only_x, EPISODES, standardize=True, max_epochs=5).f1 < 0.2
