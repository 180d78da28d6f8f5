"""Speed and learning measurements. Run them from the checkout's root."""

from importlib.util import find_spec

# The checkout's package hides an installed copy, and only an editable install joins it to recipes/.
if find_spec("trl_explore.recipes") is None:
    raise ImportError("The benchmarks need this checkout, installed with `pip install -e .`.")
