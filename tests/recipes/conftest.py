import shutil

import pytest

from tests.recipes.driving import run


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """An uninterrupted smoke run of 400 frames, saved at 208 and 400. Leave it as it is."""
    folder = tmp_path_factory.mktemp("reference")
    run(folder, draws=True)
    return folder


@pytest.fixture
def finished(reference, tmp_path):
    """A copy of it."""
    return shutil.copytree(reference, tmp_path / "a finished rün")


@pytest.fixture
def cli(monkeypatch, tmp_path, capsys):
    """Run `trl-explore` in this process and in `tmp_path`. Return its status and what it said."""
    from trl_explore.recipes.cli import main

    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        capsys.readouterr()
        monkeypatch.setattr("sys.argv", ["trl-explore", *map(str, arguments)])
        try:
            main()
            status = 0
        except SystemExit as stop:
            status = stop.code
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return call
