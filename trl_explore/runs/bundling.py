"""Building a graph's C++ kernels together, and not one by one.

Inductor runs the compiler once for each CPU kernel. Reading the headers takes most of a second each
time, and a graph may have a hundred kernels. This file holds our uses of its private build names.
"""

import importlib.util
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

_INCLUDE = re.compile(r"^\s*#include <.*>$", re.MULTILINE)
_FEWEST_IN_A_BUNDLE = 8


@contextmanager
def bundled_kernels() -> Iterator[None]:
    """Inside, Inductor gets the same kernels from a few compiler runs, one for each core."""
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codecache import LambdaFuture

    stock, waiting, built = AsyncCompile.cpp_pybinding, [], {}

    def defer(compiler: Any, argtypes: list[str], source: str) -> Any:
        waiting.append(kernel := (tuple(argtypes), source))

        def result() -> Callable:
            if waiting:
                built.update(_try_bundles(compiler, list(dict.fromkeys(waiting))))
                waiting.clear()
            alone = built.get(kernel) or stock(compiler, argtypes, source)
            return alone.result() if isinstance(alone, LambdaFuture) else alone

        return LambdaFuture(result)

    with mock.patch.object(AsyncCompile, "cpp_pybinding", defer):
        yield


def _try_bundles(compiler: Any, kernels: list[tuple[tuple[str, ...], str]]) -> dict:
    """Return nothing where this torch's code does not bundle. Its own way then does the work."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache as Cache

    count = max(1, min(os.cpu_count() or 1, len(kernels) // _FEWEST_IN_A_BUNDLE))
    bundles = [kernels[place::count] for place in range(count)]
    submit = compiler.submit if count > 1 else None
    try:
        builds = [
            Cache.load_pybinding_async([], _source(x, Cache), submit_fn=submit) for x in bundles
        ]
        return {
            kernel: _load(build().__self__, f"kernel_{place}")
            for bundle, build in zip(bundles, builds, strict=True)
            for place, kernel in enumerate(bundle)
        }
    except (AttributeError, ImportError, KeyError, RuntimeError, TypeError):
        return {}


def _source(kernels: Sequence[tuple[tuple[str, ...], str]], cache: Any) -> str:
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
