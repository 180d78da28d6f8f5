import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh_torch():
    torch.manual_seed(0)
    torch.compiler.reset()
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
