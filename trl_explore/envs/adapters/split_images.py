"""Taking the images back out of a Gymnasium dictionary that was flattened."""

import re
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import Transform

from trl_explore.functional.images import is_image


class SplitImages(Transform):
    """Give each image of a ``Dict`` space its own key, and leave the rest as ``"observation"``.

    An image named ``x`` becomes ``"pixels_x"``. With nothing else in the dictionary, the first
    image is ``"observation"``.

    Attributes:
        keys: all the observations that it writes.
    """

    def __init__(self, space: Any) -> None:
        from gymnasium.spaces import flatdim

        super().__init__(in_keys=[], out_keys=[])
        self.pictures: dict[str, tuple[slice, Bounded]] = {}
        self.rest, start = list[slice](), 0
        for name, part in space.items():
            place = slice(start, start := start + flatdim(part))
            if is_image(part.shape or ()):
                spec = Bounded(
                    torch.tensor(part.low),
                    torch.tensor(part.high),
                    dtype=torch.tensor(part.low).dtype,
                )
                # The key also names a module, and a file.
                self.pictures["pixels_" + re.sub(r"\W", "_", str(name))] = (place, spec)
            else:
                self.rest.append(place)
        if not self.rest:
            self.pictures["observation"] = self.pictures.pop(next(iter(self.pictures)))
        self.keys = list({"observation": None, **self.pictures})

    @classmethod
    def of(cls, env: Any) -> "SplitImages | None":
        """Return the transform for a Gymnasium env that was flattened, if it needs one."""
        from gymnasium import spaces, wrappers

        single = getattr(getattr(env, "vector_env", None), "envs", [None])[0]
        space: Any
        if isinstance(single, wrappers.FlattenObservation):
            space = single.env.observation_space
        else:
            space = getattr(getattr(env, "simulators", None), "flattened_space", None)
        has_images = isinstance(space, spaces.Dict) and any(
            is_image(x.shape or ()) for x in space.values()
        )
        return cls(space) if has_images else None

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
