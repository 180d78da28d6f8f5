"""Finding, on a CPU, the tensors that a run on a GPU would leave on the host."""

import sys
import traceback

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

FACTORIES = {
    *(torch.arange, torch.empty, torch.eye, torch.full, torch.linspace, torch.ones, torch.rand),
    *(torch.randint, torch.randn, torch.randperm, torch.tensor, torch.zeros),
}
# These take tensors from two devices, or only look at them.
MAY_MIX = {
    *("__getitem__", "__setitem__", "__set__", "__deepcopy__"),
    *("copy_", "_has_compatible_shallow_copy_type"),
}


def is_on_host(tensor):
    return getattr(tensor, "is_on_host", False)


def runs_on_the_host():
    """Whether the caller works on the CPU alone, which here cannot be told from the GPU."""
    codes = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(2))]
    # A spec that is on the CPU already does not move its bounds there.
    is_a_spec = codes[0].co_filename.endswith("tensor_specs.py")
    return is_a_spec or any(code.co_name in ("distinct_actions", "_frames") for code in codes)


def names_a_device(values):
    return any(isinstance(x, torch.device | str | Tensor) for x in values)


class HostTensors(TorchFunctionMode):
    """The CPU plays the GPU. A tensor made without a device is marked, as is what is made from it.

    Moving it clears the mark. Using it beside an unmarked tensor fails, as it would on a GPU.
    """

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        result = function(*args, **kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if kwargs.get("device") is not None or (name == "to" and names_a_device(args[1:])):
            return result.view_as(result) if is_on_host(result) else result
        if name == "cpu":
            result = result.view_as(result)
            result.is_on_host = True
            return result
        host = [x for x in tensors if is_on_host(x)]
        if name in MAY_MIX:
            stays_on_host = name == "__getitem__" and is_on_host(args[0])
        elif 0 < len(host) < len(tensors):
            stays_on_host = False
            assert runs_on_the_host() or all(x.ndim == 0 for x in host), (
                f"{name} would mix devices on a GPU."
            )
        else:
            stays_on_host = bool(host) or function in FACTORIES
        for value in tree_leaves(result) if stays_on_host else ():
            if isinstance(value, Tensor):
                value.is_on_host = True
        return result
