import gc
import sys

import pytest
import torch


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True, scope="session")
def _cheaper_runs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.fsync", lambda file: None)  # No test cuts the power.
        yield


@pytest.fixture(autouse=True)
def _capture_stays_open():
    """Importing Ray closes all log handlers, and absl's would close the stream it first met."""
    if logging := sys.modules.get("absl.logging"):
        logging.get_absl_handler().python_handler.stream = sys.__stderr__


@pytest.fixture(autouse=True)
def _fresh_torch():
    torch.manual_seed(0)
    torch.compiler.reset()
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """Or each full collection would walk through all that torch has imported and cached so far."""
    gc.collect()
    gc.freeze()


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
