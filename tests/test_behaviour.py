"""What each bonus does on the probes of `benchmarks/behaviour.py`, which the manual tabulates."""

import pytest

from benchmarks.behaviour import GENERAL, probe

FALL_ON_A_REVISIT = {"count", "features", "ride", "noveld", "e3b", "etd", "deir", "ngu", "re3"}
FADE = {"lwm", "rnd", "ride", "noveld", "etd", "disagreement", "maxinfo", "cpc"}
RESIST_A_TV = {"icm", "e3b", "etd", "deir", "ngu"}
LOVE_A_TV = {"lwm", "rnd", "ride", "noveld", "maxinfo", "features"}


@pytest.mark.parametrize("name", GENERAL)
def test_a_bonus_behaves_as_the_manual_says(name):
    ratios = probe(GENERAL[name])
    assert (ratios["revisit"] < 0.8) == (name in FALL_ON_A_REVISIT)
    assert (ratios["reset"] == pytest.approx(1, rel=0.01)) == (name != "re3")
    assert (ratios["trained"] < 0.65) == (name in FADE)
    assert name not in RESIST_A_TV or ratios["tv"] < 0.65
    assert name not in LOVE_A_TV or ratios["tv"] > 1.5
