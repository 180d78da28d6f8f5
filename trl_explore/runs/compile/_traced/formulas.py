"""torch's elementwise operators, as C++. ``{0}`` is an operator's first argument, and so on."""

import math

import torch

C_TYPES = {
    torch.bool: "uint8_t",
    torch.uint8: "uint8_t",
    torch.int8: "int8_t",
    torch.int16: "int16_t",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
    torch.float32: "float",
    torch.float64: "double",
}

# Their arguments are first cast to the result's dtype. Each treats NaN as torch does.
FOR_ANY_DTYPE = {
    "abs": "magnitude({0})",
    "add": "{0} + {2} * {1}",
    "addcmul": "{0} + {3} * {1} * {2}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "clamp": "smaller(larger({0}, {1}), {2})",
    "clamp_max": "smaller({0}, {1})",
    "clamp_min": "larger({0}, {1})",
    "clone": "{0}",
    "copy": "{1}",
    "lift_fresh_copy": "{0}",
    "logical_and": "({0} != 0) & ({1} != 0)",
    "logical_not": "{0} == 0",
    "logical_or": "({0} != 0) | ({1} != 0)",
    "masked_fill": "pick({1} != 0, {2}, {0})",
    "maximum": "larger({0}, {1})",
    "minimum": "smaller({0}, {1})",
    "mul": "{0} * {1}",
    "neg": "-{0}",
    "relu": "pick({0} < 0, {T}(0), {0})",
    "rsub": "{1} - {2} * {0}",
    "sgn": "({0} > 0) - ({0} < 0)",
    "sign": "({0} > 0) - ({0} < 0)",
    "sub": "{0} - {2} * {1}",
    "threshold_backward": "pick({1} <= {2}, {T}(0), {0})",
    "_to_copy": "{0}",
    "where": "pick({0} != 0, {1}, {2})",
}
_SAME_NAME = "asinh ceil cos exp expm1 floor log log1p log2 sigmoid sin sinh sqrt tanh"
FOR_FLOATS = {
    **{name: f"math::{name}({{0}})" for name in _SAME_NAME.split()},
    "div": "{0} / {1}",
    "lerp": "pick(magnitude({2}) < 0.5f, {0} + {2} * ({1} - {0}), {1} - ({1} - {0}) * (1 - {2}))",
    "pow": "math::pow({0}, {1})",
    "reciprocal": "1 / {0}",
    "round": "math::rint({0})",
    "rsqrt": "1 / math::sqrt({0})",
    "sigmoid_backward": "{0} * (1 - {1}) * {1}",
    "silu": "{0} * math::sigmoid({0})",
    "silu_backward": "{0} * math::sigmoid({1}) * (1 + {1} * (1 - math::sigmoid({1})))",
    "softplus": "pick({0} * {1} > {2}, {0}, math::log1p(math::exp({0} * {1})) / {1})",
    "softplus_backward": "pick({1} * {2} > {3}, {0}, {0} * math::sigmoid({1} * {2}))",
    "tanh_backward": "{0} * (1 - {1} * {1})",
}
# With the numbers that they take as a second argument. A division by zero would end the process.
FOR_INTEGERS = {
    "floor_divide": ("floor_divide({0}, {1})", range(1, 2**63)),
    "remainder": ("modulo({0}, {1})", range(1, 2**63)),
    "__rshift__": ("{0} >> {1}", range(64)),
}
POWERS: dict[object, str] = {0.5: "math::sqrt({0})", 1: "{0}", 2: "{0} * {0}", 3: "{0} * {0} * {0}"}
TESTS = {
    "isnan": "{0} != {0}",
    "isneginf": "{0} == -__builtin_inff()",
    "isposinf": "{0} == __builtin_inff()",
}
COMPARISONS = {"eq": "==", "ge": ">=", "gt": ">", "le": "<=", "lt": "<", "ne": "!="}

# The value that each fills its result with, or the name of the argument that holds it.
FILLS: dict[str, int | str] = {
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), 0),
    **dict.fromkeys(("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"), 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
    **dict.fromkeys(("full", "full_like", "new_full"), "fill_value"),
    "fill": "value",
    "scalar_tensor": "s",
}


def cast(value: str, source: torch.dtype, target: torch.dtype) -> str:
    """Return C++ that converts as torch does."""
    if target is torch.bool:
        return f"uint8_t(({value}) != 0)"
    if source.is_floating_point and target is torch.uint8:
        return f"uint8_t(int64_t({value}))"
    return f"{C_TYPES[target]}({value})"


def literal(number: float, dtype: torch.dtype) -> str:
    """Return a Python number as C++ of this dtype."""
    number = float(number) if dtype.is_floating_point else number
    if not isinstance(number, float):
        return cast(f"int64_t({int(number) % 2**64}ULL)", torch.int64, dtype)
    sign = "-" * (number < 0)
    text = repr(number) if math.isfinite(number) else f"{sign}__builtin_inf()"
    return cast('__builtin_nan("")' if math.isnan(number) else text, torch.float64, dtype)
