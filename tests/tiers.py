"""Which tests are slow, and running as many of those as there is time for.

The marker `slow_except` keeps the named cases of a test out of the slow tier:

    @pytest.mark.slow_except(recipe=["dqn", "ppo_bonus"], overrides="env=atari")

A case is named if each of those parameters has one of its values. A class goes by its name, and a
command line by any of its words. With several markers, one must name the case.
"""

import random
import time

import pytest


def pytest_addoption(parser):
    parser.addoption("--deadline", type=int, help="skip the tests not begun by this Unix time")
    parser.addoption("--rotate", metavar="SEED", help="begin at a test that this text chooses")


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    if isinstance(cases := (yield), list) and cases:
        _mark_slow_cases(cases)
    return cases


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if (seed := config.getoption("rotate")) and items:
        first = random.Random(seed).randrange(len(items))
        items[:] = items[first:] + items[:first]
    # Begun last, a long test would leave the other workers idle.
    items.sort(key=lambda item: not item.get_closest_marker("first"))


def pytest_runtest_setup(item):
    if (deadline := item.config.getoption("deadline")) and time.time() > deadline:
        pytest.skip("the deadline has passed")


def _mark_slow_cases(cases):
    markers = list(cases[0].iter_markers("slow_except"))
    for marker in markers:
        for parameter, wanted in marker.kwargs.items():
            for value in _as_list(wanted):
                if not any(_is_named(case, marker.kwargs | {parameter: value}) for case in cases):
                    raise ValueError(f"{cases[0].originalname} has no {parameter}={value!r}.")
    for case in cases:
        if markers and not any(_is_named(case, marker.kwargs) for marker in markers):
            case.add_marker(pytest.mark.slow)


def _is_named(case, wanted):
    given = case.callspec.params
    return all(any(x in _names(given[key]) for x in _as_list(xs)) for key, xs in wanted.items())


def _names(value):
    words = value.split() if isinstance(value, str) else []
    return [value, getattr(value, "__name__", value), *words]


def _as_list(value):
    return value if isinstance(value, list) else [value]
