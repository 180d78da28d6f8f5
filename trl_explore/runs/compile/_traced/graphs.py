"""Tidying and sizing up a recorded graph of operators."""

import math
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

# About 100 microseconds of one core. Waking other threads for less costs more than it saves.
_MOST_PRODUCTS_ON_ONE_THREAD = 2**22
_PRODUCTS_FOR_AN_ENTRY = 32  # An entry of any other operator takes about as long as this many.
# Their work does not grow with the table that they index, which may be a whole replay buffer.
_READS_SOME = (aten.index, aten.index_select, aten.gather, aten.take, aten.embedding)
_WRITES_SOME = (aten.index_put_, aten.index_copy_, aten.scatter_, aten.scatter_add_)


def tidy(module: fx.GraphModule) -> None:
    """Remove what only autograd needed, and what leads nowhere, so that no later pass reads it."""
    for node in list(module.graph.nodes):
        if node.target in (aten.alias.default, aten.detach.default):
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)
    module.graph.eliminate_dead_code()


def drop_unused_arguments(module: fx.GraphModule) -> list[int]:
    """Return the places of those that remain."""
    arguments = module.graph.find_nodes(op="placeholder")
    used = [place for place, node in enumerate(arguments) if node.users]
    for node in arguments:
        if not node.users:
            module.graph.erase_node(node)
    return used


def lift_constants(module: fx.GraphModule) -> list[Tensor]:
    """Turn the weights and buffers into arguments, or the compiler would fold their values in."""
    graph, arguments, held = module.graph, {}, list[Tensor]()
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node in [node for node in graph.nodes if node.op == "get_attr"]:
        value: Any = getattr(module, str(node.target))
        is_literal = all(user.target is aten.lift_fresh_copy.default for user in node.users)
        if not isinstance(value, Tensor) or is_literal:
            continue
        # `weight` and `weight.data` are two objects, and must become one argument.
        place = (value.data_ptr(), value.dtype, value.shape, value.stride())
        if place not in arguments:
            with graph.inserting_before(first):
                arguments[place] = graph.placeholder(f"held_{len(held)}")
            held.append(value.detach())
        node.replace_all_uses_with(arguments[place])
    for node in [node for node in graph.nodes if node.op == "get_attr" and not node.users]:
        graph.erase_node(node)
    # A back end passes the module's own tensors as arguments too. One that then comes twice cannot
    # be changed in place, so each call would copy a whole priority table or buffer.
    kept = {node.target for node in graph.find_nodes(op="get_attr")}
    for name in {*module._parameters, *module._buffers} - kept:
        delattr(module, name)
    graph.set_codegen(fx.graph.CodeGen())
    module.recompile()
    return held


def is_small(module: fx.GraphModule) -> bool:
    """Whether each operator is too little work to share between a CPU's threads."""
    operators = [node for node in module.graph.nodes if not getattr(node.target, "is_view", True)]
    return all(_work(node) <= _MOST_PRODUCTS_ON_ONE_THREAD for node in operators)


def _work(node: Any) -> float:
    """Estimate an operator's time, in the products of two numbers that would take as long."""
    if node.target.namespace == "trl_explore" or "convolution" in node.target.name():
        return math.inf
    values = tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)])
    if node.target in (aten.mm.default, aten.bmm.default, aten.addmm.default):
        return values[0].numel() * node.args[-2].meta["val"].shape[-1]
    if node.target.overloadpacket in _READS_SOME:
        values = values[:1]
    elif node.target.overloadpacket in _WRITES_SOME:
        values = values[2:]
    sizes = [x.numel() for x in values if isinstance(x, Tensor)]
    return _PRODUCTS_FOR_AN_ENTRY * max(sizes, default=0)
