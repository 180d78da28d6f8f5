import functools
import shutil

import pytest

from tests.recipes.driving import run


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """An uninterrupted smoke run of 400 frames, saved at 208 and 400. Leave it as it is."""
    folder = tmp_path_factory.mktemp("reference")
    run(folder, draws=True)
    return folder


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Return the folder of a smoke run that tests share. Leave it as it is."""

    @functools.cache
    def folder_of(recipe, *overrides):
        run(folder := tmp_path_factory.mktemp(recipe), *overrides, recipe=recipe)
        return folder

    return folder_of


@pytest.fixture
def finished(reference, tmp_path):
    """A copy of it."""
    return shutil.copytree(reference, tmp_path / "a finished rün")
