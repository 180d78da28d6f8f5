"""Writing a program's kernels, products and checks as C++."""

import math
from collections.abc import Callable, Sequence

from trl_explore.runs.compile._traced.formulas import C_TYPES
from trl_explore.runs.compile._traced.steps import Block, Check, Kernel, Kind, Product, Step, View

# Waking other threads for fewer entries costs more than it saves.
_FEWEST_TO_SHARE = 2**16
# A sum's terms are kept, this many at a time, and added up by a loop of their own. GCC 12 gets
# OpenMP's `reduction` wrong in a loop where it has turned a term of zero into a branch.
_TERMS_AT_ONCE = 512


class Source:
    """A C++ file with a function for each run of steps that needs no Python.

    Each takes a table of pointers and the number of threads. It returns 0, or one more than the
    place in ``checks`` of one that failed.

    Args:
        address_of: returns a block's address, as C++ that reads the table ``p``.
    """

    def __init__(self, address_of: Callable[[Block], str]) -> None:
        self._address_of, self.checks = address_of, list[Check]()
        # Kernels of the same text, as for two layers of one size, are built once.
        self._kernels: dict[str, str] = {}
        self._functions: list[str] = []

    def add_function(self, steps: Sequence[Step]) -> str:
        """Add a function that takes these steps, and return its name."""
        name, body = f"run_{len(self._functions)}", "\n  ".join(map(self._call, steps))
        self._functions.append(
            f'extern "C" int {name}(char** p, int threads) {{\n  {body}\n  return 0;\n}}'
        )
        return name

    def __str__(self) -> str:
        kernels = (f"KERNEL {name}{text}" for text, name in self._kernels.items())
        return "\n".join(['#include "traced.h"', *kernels, *self._functions, ""])

    def _pointer(self, view: View) -> str:
        return f"({C_TYPES[view.dtype]}*)({self._address_of(view.block)} + {view.offset})"

    def _call(self, step: Step) -> str:
        if isinstance(step, Check):
            self.checks.append(step)
            return f"if (*{self._pointer(step.failures)}) return {len(self.checks)};"
        if isinstance(step, Product):
            sizes = (*step.out.shape, step.left.shape[-1], *step.left.strides, *step.right.strides)
            pointers = map(self._pointer, (step.out, step.left, step.right))
            return f"((Multiply)p[0])(threads, {', '.join([*map(str, sizes), *pointers])});"
        assert isinstance(step, Kernel)
        text, arrays = _kernel(step)
        name = self._kernels.setdefault(text, f"kernel_{len(self._kernels)}")
        return f"{name}({', '.join(['threads', *map(self._pointer, arrays)])});"


def _kernel(kernel: Kernel) -> tuple[str, list[View]]:
    """Return a kernel's parameters and body, and the views to call it with."""
    *outer, inner = sizes = kernel.sizes
    arrays: dict[View, str] = {}
    values: dict[View, str] = {}  # The variable that holds each view's entry.
    stores: dict[View, str] = {}
    start, before, inside, after = (list[str]() for _ in range(4))
    index, piece = f"i{len(outer)}", min(inner, _TERMS_AT_ONCE)

    def entry(view: View) -> str:
        terms = [f"i{dim} * {stride}" for dim, stride in enumerate(view.strides) if stride]
        return f"{arrays.setdefault(view, f'a{len(arrays)}')}[{' + '.join(terms) or 0}]"

    def define(lines: list[str], view: View, value: str) -> str:
        name = f"v{len(before) + len(inside)}"
        lines.append(f"{C_TYPES[view.dtype]} {name} = {value};")
        return name

    def read(view: View) -> str:
        if view not in values:
            values[view] = define(inside if view.strides[-1] else before, view, entry(view))
        return values[view]

    for out, formula, inputs, kind in kernel.statements:
        if kind is Kind.IN_ORDER:
            given = [(entry if x.block is out.block else read)(x) for x in inputs]
            inside.append(formula.format(*given, out=f"(&{entry(out)})") + ";")
            continue
        looks_up = kind is Kind.LOOKS_UP
        given = [f"(&{entry(x)})" for x in inputs[:looks_up]] + [*map(read, inputs[looks_up:])]
        value = formula.format(*given)
        if kind is not Kind.SUMS:
            values[out] = stores[out] = define(inside, out, value)
            continue
        total = entry(out)
        start.append(f"__builtin_memset({arrays[out]}, 0, {out.block.size});")
        if out.strides[-1]:
            inside.append(f"{total} += {value};")
        else:
            terms = f"terms{len(after)}"
            before.append(f"{C_TYPES[out.dtype]} {terms}[{piece}];")
            inside.append(f"{terms}[{index} - first] = {value};")
            after.append(f"{total} += sum({terms}, end - first);")
    inside += [f"{entry(view)} = {x};" for view, x in stores.items() if view.block in kernel.writes]

    # Threads take the outer loops up to the first along which something is summed.
    apart = [all(x.out.strides[dim] for x in kernel.statements) for dim in range(len(sizes))]
    shared = [*apart, False].index(False) if math.prod(sizes) >= _FEWEST_TO_SHARE else 0
    has_vectors = inner > 1
    if kind is Kind.IN_ORDER:  # A row that goes to one place cannot meet itself.
        shared, has_vectors = 0, bool(out.strides[-1] and not inputs[0].strides[-1])
    threads = "#pragma omp parallel for{} num_threads(threads)"
    if shared and outer:
        start.append(threads.format(f" collapse({min(shared, len(outer))})"))
    vectors = threads.format(" simd") if shared and not outer else "#pragma omp simd"
    loops = [f"for (int64_t i{dim} = 0; i{dim} < {n}; i{dim}++)" for dim, n in enumerate(outer)]
    if after and inner > piece:
        before.append(f"for (int64_t first = 0; first < {inner}; first += {piece})")
        bounds = f"const int64_t end = smaller<int64_t>(first + {piece}, {inner});"
    else:
        bounds = f"constexpr int64_t first = 0, end = {inner};"
    loop = f"for (int64_t {index} = first; {index} < end; {index}++)"
    lines = [*start, *loops, "{", *before, "{", bounds, *[vectors] * has_vectors, loop]
    body = "\n  ".join([*lines, "{", *inside, "}", *after, "}}"])
    parameters = [f"{C_TYPES[view.dtype]}* {name}" for view, name in arrays.items()]
    return f"({', '.join(['int threads', *parameters])}) {{\n  {body}\n}}", list(arrays)
