"""Saving Gymnasium's simulators as a pickle, and reading one that may come from anyone.

An ordinary unpickler calls whatever the file names. This one finds only what a simulator that was
built here holds too, plain data, envs and spaces, and the classes of the env's own code. The file's
bytecode is never used: a lambda gets the same lambda's code from the simulator that was built here.
"""

import collections
import dataclasses
import enum
import functools
import importlib
import io
import pickle
import random
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from copy import deepcopy
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
import torch
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from torch import Tensor
from torchrl.checkpoint import GlobalRNGState

_TRIAL_STEPS = 25
_LIBRARIES = ("gymnasium", "trl_explore")


@dataclasses.dataclass
class Trial:
    """Playing a spare simulator, to see what it holds in mid-episode.

    Attributes:
        make: builds one.
        choose: returns a legal action for an observation, if some are illegal.
    """

    make: Callable[[], gymnasium.Env]
    choose: Callable[[Any, np.random.Generator], Any] | None

    @functools.cached_property
    def survives_pickling(self) -> bool:
        """Whether a copy that is made in mid-episode goes on as its original does.

        That a pickle loads says nothing: MuJoCo's, Box2D's and ALE's come back as new envs.
        """
        try:
            with (
                self.played_spare() as (original, observation),
                closing(_read(cloudpickle.dumps(original), [original])) as copy,
            ):
                futures = []
                for env in (original, copy):
                    with _generators_kept():  # An env may draw from these too.
                        futures.append([*self._play(env, observation), deepcopy(env.reset()[0])])
                return _is_complete(copy) and data_equivalence(futures[0], futures[1], exact=True)
        except Exception:  # A copy without its state often cannot step at all.
            return False

    @contextmanager
    def played_spare(self) -> Iterator[tuple[gymnasium.Env, Any]]:
        """Yield a new simulator in mid-episode, and what it shows."""
        with _generators_kept(), closing(self.make()) as spare:
            yield spare, self._play(spare, spare.reset(seed=0)[0])[-1]

    def _play(self, env: gymnasium.Env, observation: Any) -> list[Any]:
        """Return all that the env gave, which ends with the observation to act on next."""
        seen, generator, actions = [], np.random.default_rng(0), deepcopy(env.action_space)
        actions.seed(0)
        for _ in range(_TRIAL_STEPS):
            action = self.choose(observation, generator) if self.choose else actions.sample()
            observation, reward, terminated, truncated, _ = env.step(action)
            seen += [np.array([reward, terminated, truncated], dtype=float), deepcopy(observation)]
            if terminated or truncated:
                seen.append(observation := deepcopy(env.reset()[0]))
        return seen


def pickled(copies: Sequence[gymnasium.Env], arrays: Any, seed: int | None) -> Tensor | None:
    """Return a pickle as a tensor of bytes, which a checkpoint can hold without opening it."""
    try:
        data = cloudpickle.dumps((types.SimpleNamespace(envs=copies), arrays, None, seed))
    except Exception:  # An env may hold anything, and refuse in any way.
        return None
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def unpickled(data: Tensor, like: Sequence[gymnasium.Env], trial: Trial) -> tuple | None:
    """Return the copies, arrays and seed that :func:`pickled` was given, or else None.

    It runs no code from ``data``, which may name only what the copies in ``like`` and a spare hold.
    """
    try:
        with trial.played_spare() as (spare, _):
            # A snapshot may hold its copies in one of Gymnasium's vector envs.
            known = [*like, spare, SyncVectorEnv, AutoresetMode]
            holder, arrays, _, seed = _read(data.numpy().tobytes(), known)
        state = (holder.envs, arrays, seed)
        return state if _is_complete(state) else None
    except Exception:  # The env's code may have changed since.
        return None


@contextmanager
def _generators_kept() -> Iterator[None]:
    generators = GlobalRNGState()
    before = generators.state_dict()
    try:
        yield
    finally:
        generators.load_state_dict(before)


class _Unknown:
    """Stands for anything else that the file names, and does nothing."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __call__(self, *_: Any, **__: Any) -> "_Unknown":
        return self

    def __setstate__(self, state: Any) -> None: ...


def _plain_data() -> list[Any]:
    """Return a sample of each kind of data that any env may come to hold during an episode."""
    builtins = [bool, int, float, complex, str, list, tuple, dict, set, frozenset, range, slice]
    holders: list[type] = [collections.Counter, collections.OrderedDict, collections.defaultdict]
    holders += [collections.deque, functools.partial, types.SimpleNamespace, types.MethodType]
    arrays = [np.zeros(1), np.zeros(4)[::2], np.float32(0), torch.zeros(1, device="cpu")]
    generators = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]
    return [*builtins, *holders, *arrays, *generators, types.CellType(), types.CellType(0)]


def _name_of(value: Any) -> tuple[Any, Any]:
    name = getattr(value, "__qualname__", getattr(value, "__name__", None))
    return getattr(value, "__module__", None), name


def _signature(name: str, bytecode: bytes, constants: tuple, names: tuple) -> tuple:
    """Tell functions apart by what they do, and not by where their file is."""
    return name, bytecode, names, tuple(x for x in constants if isinstance(x, int | float | str))


class _Inventory(cloudpickle.Pickler):
    """The classes, functions and modules that the pickle of ``value`` names."""

    def __init__(self, value: Any) -> None:
        super().__init__(io.BytesIO())
        self.named: dict[tuple[Any, Any], Any] = {}
        self.functions: dict[tuple, types.FunctionType] = {}
        self._seen = set[types.FunctionType]()
        self.dump(value)

    def persistent_id(self, value: Any) -> Any:
        """Anything but None is pickled in place of the value."""
        is_whole = isinstance(value, type | types.ModuleType | types.FunctionType)
        if is_whole or (callable(value) and isinstance(_name_of(value)[1], str)):
            self.named[_name_of(value)] = value
        if isinstance(value, types.FunctionType) and value not in self._seen:
            self._seen.add(value)
            code = value.__code__
            key = _signature(code.co_qualname, code.co_code, code.co_consts, code.co_names)
            self.functions[key] = value
            return [value.__closure__, value.__defaults__, value.__kwdefaults__]
        return 0 if is_whole else None


class _Reader(pickle.Unpickler):
    def __init__(self, data: bytes, own: _Inventory) -> None:
        super().__init__(io.BytesIO(data))
        self._own, self._made = own, set[types.FunctionType]()
        envs = [
            x for x in own.named.values() if isinstance(x, type) and issubclass(x, gymnasium.Env)
        ]
        self._packages = {x.__module__.partition(".")[0] for x in envs}
        # Each of these could otherwise reach any code.
        self._replaced: dict[tuple[str, str], Any] = {
            ("builtins", "getattr"): lambda holder, name: self._checked(getattr(holder, name)),
            ("torch", "_load_from_bytes"): lambda x: torch.load(io.BytesIO(x), weights_only=True),
            ("cloudpickle", "subimport"): lambda name: self._checked(sys.modules.get(name)),
            ("cloudpickle", "_builtin_type"): self._builtin_type,
            ("cloudpickle", "_make_function"): self._function,
            ("cloudpickle", "_function_setstate"): self._fill_function,
            ("cloudpickle", "_make_skeleton_class"): self._class,
            ("cloudpickle", "_make_skeleton_enum"): self._class,
        }

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("numpy.core."):  # NumPy 1's name, which NumPy 2 loads only on use.
            importlib.import_module(module)
        try:
            found = functools.reduce(getattr, name.split("."), sys.modules[module])
        except (KeyError, AttributeError):
            return _Unknown
        return self._checked(found)

    def _checked(self, found: Any) -> Any:
        module, name = _name_of(found)
        if (replaced := self._replaced.get((str(module).partition(".")[0], name))) is not None:
            return replaced
        is_class = isinstance(found, type)
        is_known = (
            (module, name) in self._own.named
            or isinstance(found, enum.Enum | np.ufunc | torch.dtype)
            or (is_class and issubclass(found, gymnasium.Env | gymnasium.Space | np.generic))
        )
        is_method = isinstance(found, types.FunctionType | types.MethodType) and "." in name
        is_own = (is_class or is_method) and self._is_the_envs_code(module)
        return found if is_known or is_own else _Unknown

    def _is_the_envs_code(self, module: str) -> bool:
        """Whether a module is in the package of the env or a wrapper, or is a user's own file."""
        package, file = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None)
        is_installed = (
            file is None
            or file.startswith(sysconfig.get_path("stdlib"))
            or any(folder in file for folder in ("site-packages", "dist-packages"))
        )
        return package not in _LIBRARIES and (package in self._packages or not is_installed)

    def _builtin_type(self, name: str) -> Any:
        return self._code if name == "CodeType" else self._checked(getattr(types, name))

    def _code(self, *fields: Any) -> Any:
        """Take ``CodeType``'s arguments, and return the function here that has such code."""
        return self._checked(self._own.functions.get(_signature(fields[12], *fields[6:9])))

    def _function(self, own: Any, *rest: Any) -> Any:
        if own not in self._own.functions.values():
            return _Unknown()
        made = types.FunctionType(own.__code__, own.__globals__, closure=rest[-1])
        self._made.add(made)
        return made

    def _fill_function(self, function: Any, state: tuple[dict, dict]) -> None:
        if function in self._made:
            attributes, slots = state
            vars(function).update(attributes)
            function.__defaults__ = slots["__defaults__"]
            function.__kwdefaults__ = slots["__kwdefaults__"]
            for cell, saved in zip(
                function.__closure__ or (), slots["__closure__"] or (), strict=True
            ):
                with suppress(ValueError):  # It is empty.
                    cell.cell_contents = saved.cell_contents

    def _class(self, _: Any, name: str, *__: Any) -> Any:
        """A class of a script, or of a function, is pickled whole. Take the one that is here."""
        here = [*self._own.named.values(), *vars(sys.modules["__main__"]).values()]
        found = [x for x in here if isinstance(x, type) and x.__name__ == name]
        return self._checked(found[0]) if found else _Unknown


def _read(data: bytes, like: Sequence[Any]) -> Any:
    """Unpickle ``data``, with a placeholder for whatever the objects in ``like`` do not explain."""
    return _Reader(data, _Inventory([*like, *_plain_data()])).load()


def _is_complete(value: Any) -> bool:
    """Whether what :func:`_read` gave holds no placeholder."""
    return _name_of(_Unknown) not in _Inventory(value).named
