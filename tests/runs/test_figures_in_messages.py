import pytest

from trl_explore.runs.progress import as_score
from trl_explore.runs.resources import as_bytes


@pytest.mark.parametrize(
    ("value", "text"), [(-0.0, "0.0"), (-0.0312, "-0.0312"), (0.857, "0.857"), (-25.94, "-25.9")]
)
def test_a_small_score_keeps_its_digits(value, text):
    assert as_score(value) == text


def test_a_size_has_a_unit_that_suits_it():
    assert [as_bytes(x) for x in (12_300_000, 7 * 10**12)] == ["12.3MB", "7.00TB"]
