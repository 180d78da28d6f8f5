"""Taking the images back out of a Gymnasium dictionary that was flattened."""

import re
from typing import Any

import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torchrl.data import Composite, TensorSpec, Unbounded
from torchrl.envs import Transform

from trl_explore.envs.adapters.gym_spaces import spec_of
from trl_explore.functional.images import is_image


class SplitImages(Transform):
    """Give each image of a ``Dict`` space its own key, and leave the rest as ``"observation"``.

    An image named ``x`` becomes ``"pixels_x"``. With nothing else in the dictionary, the first
    image is ``"observation"``.

    Attributes:
        keys: all the observations that it writes.
    """

    def __init__(self, space: Any) -> None:
        super().__init__(in_keys=[], out_keys=[])
        self.pictures: dict[str, tuple[slice, TensorSpec]] = {}
        self.rest, start = list[slice](), 0
        for name, part in space.items():
            place = slice(start, start := start + spaces.flatdim(part))
            if is_image(part.shape or ()):
                # The key also names a module, and a file.
                self.pictures["pixels_" + re.sub(r"\W", "_", str(name))] = (place, spec_of(part))
            else:
                self.rest.append(place)
        if not self.rest:
            self.pictures["observation"] = self.pictures.pop(next(iter(self.pictures)))
        self.keys = list({"observation": None, **self.pictures})

    @classmethod
    def of(cls, env: Any) -> "SplitImages | None":
        """Return the transform for a Gymnasium env that was flattened, if it needs one."""
        space = getattr(getattr(env, "simulators", None), "flattened_space", None)
        parts = space.values() if isinstance(space, spaces.Dict) else ()
        return cls(space) if any(is_image(x.shape or ()) for x in parts) else None

    def _call(self, step: TensorDictBase) -> TensorDictBase:
        flat = step.get("observation")
        if self.rest:
            step.set("observation", torch.cat([flat[..., x] for x in self.rest], -1).float())
        for key, (place, spec) in self.pictures.items():
            step.set(key, flat[..., place].unflatten(-1, spec.shape).to(spec.dtype))
        return step

    def _reset(self, tensordict: TensorDictBase, reset: TensorDictBase) -> TensorDictBase:
        return self._call(reset)

    def transform_observation_spec(self, spec: Composite) -> Composite:
        if self.rest:
            width = sum(place.stop - place.start for place in self.rest)
            spec["observation"] = Unbounded((*spec.shape, width), spec.device, torch.float32)
        for key, (_, image) in self.pictures.items():
            spec[key] = image.expand(*spec.shape, *image.shape).to(spec.device)
        return spec
