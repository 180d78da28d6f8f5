"""Building a graph's C++ kernels together, and not one by one.

Inductor runs the compiler once for each CPU kernel. Reading the headers takes most of a second each
time, and a graph may have a hundred kernels. This file holds our uses of its private build names.
"""

import contextvars
import functools
import importlib.util
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from unittest import mock

_INCLUDE = re.compile(r"^\s*#include <.*>$", re.MULTILINE)
_FEWEST_IN_A_BUNDLE = 8
# How another torch's private code would refuse us. Its own way of building then does the work.
_REFUSALS = (AttributeError, ImportError, KeyError, RuntimeError, TypeError)


class _Kernel(NamedTuple):
    argtypes: tuple[str, ...]
    source: str


@contextmanager
def bundled_kernels() -> Iterator[None]:
    """Inside, Inductor gets the same kernels from a few compiler runs, one for each core.

    Those go on beside the rest of its work, so no graph can run until the block ends.
    """
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codecache import LambdaFuture

    build_alone, stock_wait, started = AsyncCompile.cpp_pybinding, AsyncCompile.wait, []

    def defer(compiler: Any, argtypes: list[str], source: str) -> _Kernel:
        return _Kernel(tuple(argtypes), source)

    def on_first_call(compiler: Any, kernel: _Kernel) -> Callable:
        """A bundle also fails at Ctrl-C, which must not have to wait for each of its kernels."""

        @functools.cache
        def built() -> Callable:
            found = build_alone(compiler, [*kernel.argtypes], kernel.source)
            return found.result() if isinstance(found, LambdaFuture) else found

        return lambda *arguments: built()(*arguments)

    def start(compiler: Any, scope: dict[str, Any]) -> None:
        """A graph's module calls this with its globals, once it has named its kernels."""
        if kernels := {name: x for name, x in scope.items() if isinstance(x, _Kernel)}:
            finish = _start_bundles(compiler, list(dict.fromkeys(kernels.values())))
            started.append((compiler, scope, kernels, finish))
        stock_wait(compiler, scope)

    try:
        with (
            _headers_meanwhile(),
            mock.patch.multiple(AsyncCompile, cpp_pybinding=defer, wait=start),
        ):
            yield
    finally:
        # After an error too, since Inductor keeps these modules for later graphs.
        for compiler, scope, kernels, finish in started:
            built = finish()
            for name, kernel in kernels.items():
                scope[name] = built.get(kernel) or on_first_call(compiler, kernel)


@contextmanager
def _headers_meanwhile() -> Iterator[None]:
    """Have the headers precompiled, which asking for any kernel does, while a graph is traced."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache as Cache

    # It loads setuptools, which edits `sys.meta_path`. In the thread, that fails others' imports.
    importlib.import_module("torch.utils.cpp_extension")

    def ask() -> None:
        with suppress(*_REFUSALS):
            Cache.load_pybinding_async([], _source([], Cache))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(contextvars.copy_context().run, ask)  # Inductor's settings are in the context.
        yield


def _start_bundles(compiler: Any, kernels: list[_Kernel]) -> Callable[[], dict[_Kernel, Callable]]:
    """Return what waits for the kernels. It gives none where this torch's code does not bundle."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache as Cache

    count = max(1, min(os.cpu_count() or 1, len(kernels) // _FEWEST_IN_A_BUNDLE))
    bundles: list[list[_Kernel]] = [[] for _ in range(count)]
    for kernel in sorted(kernels, key=lambda x: -len(x.source)):  # So that all end together.
        min(bundles, key=lambda bundle: sum(len(x.source) for x in bundle)).append(kernel)
    try:
        builds = [
            Cache.load_pybinding_async([], _source(x, Cache), submit_fn=compiler.submit)
            for x in bundles
        ]
    except _REFUSALS:
        return dict

    def finish() -> dict[_Kernel, Callable]:
        try:
            return {
                kernel: _load(build().__self__, f"kernel_{place}")
                for bundle, build in zip(bundles, builds, strict=True)
                for place, kernel in enumerate(bundle)
            }
        except _REFUSALS:
            return {}

    return finish


def _source(kernels: Sequence[_Kernel], cache: Any) -> str:
    """Give each kernel a namespace, and Inductor's own Python module around it."""
    parts = []
    for place, (argtypes, source) in enumerate(kernels):
        name = f"kernel_{place}"
        kinds = [kind.replace("const ", "") for kind in argtypes]
        arguments = ", ".join(f"parse_arg<{kind}>(args, {n})" for n, kind in enumerate(kinds))
        module = cache.suffix_template.format(
            arg_len=len(kinds),
            call_entry_func=f"{name}({arguments}); Py_RETURN_NONE;",
            entry_func=name,
            extra_parse_arg="",
        )
        renamed = re.sub(r"\bkernel\(", f"{name}(", source, count=1)
        parts.append(f"namespace bundled_{place} {{\n{renamed}\n{module}\n}}")
    text = "\n".join(parts)
    includes = "\n".join(dict.fromkeys(_INCLUDE.findall(text)))
    return f'{includes}\n{_INCLUDE.sub("", text)}\nextern "C" void kernel() {{}}\n'


def _load(bundle: Any, name: str) -> Callable:
    spec: Any = importlib.util.spec_from_file_location(f"{bundle.key}.{name}", bundle.__file__)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, name)
