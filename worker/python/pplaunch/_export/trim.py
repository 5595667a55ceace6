"""Edits of a captured generation graph, which change no result."""

import operator

import torch

from pplaunch._export.capture import input_nodes

_aten = torch.ops.aten
_CASTS = (_aten.to.dtype, _aten.to.device, _aten.to.dtype_layout, _aten.type_as.default)
_TO_THE_END = 2**63 - 1


def _confine_caches(program: torch.export.ExportedProgram) -> None:
    """Reads the batch size and the past length off the ids and the mask, never off a cache.

    Only one stage holds each cache, and every stage may need those numbers.
    """
    graph = program.graph
    ids, mask, _, *caches = input_nodes(program)
    first = next(node for node in graph.nodes if node.op != "placeholder")

    def add(target: object, value: object, *args: object) -> torch.fx.Node:
        with graph.inserting_before(first):
            node = graph.call_function(target, args)
        node.meta = {"val": value, "nn_module_stack": {}}
        return node

    def size(tensor: torch.fx.Node, axis: int) -> torch.fx.Node:
        return add(_aten.sym_size.int, tensor.meta["val"].shape[axis], tensor, axis)

    past = add(operator.sub, caches[0].meta["val"].shape[2], size(mask, 1), size(ids, 1))
    by_axis = {0: size(ids, 0), 2: past}
    for cache in caches:
        for user in list(cache.users):
            if user.target == _aten.sym_size.int:
                user.replace_all_uses_with(by_axis[user.args[1]])
                graph.erase_node(user)


def _returns_its_input(node: torch.fx.Node) -> bool:
    if node.target == _aten.dropout.default:
        return not node.args[2]
    if node.target == _aten.slice.Tensor:
        return bool(node.args[2:] == (0, _TO_THE_END))
    if node.target in _CASTS:
        given, result = node.args[0].meta["val"], node.meta["val"]
        copies = node.kwargs.get("copy") or any(argument is True for argument in node.args)
        is_same = (given.dtype, given.device) == (result.dtype, result.device)
        return is_same and not copies and node.kwargs.get("memory_format") is None
    return bool(node.target == _aten.alias.default)


def _remove_idle_steps(graph: torch.fx.Graph) -> None:
    """Each step costs a dispatch for every token, even one that does nothing."""
    outputs = graph.output_node().all_input_nodes
    for node in list(graph.nodes):
        if node.target == _aten._assert_tensor_metadata.default:
            graph.erase_node(node)
        elif _returns_its_input(node) and node not in outputs:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


def for_generation(program: torch.export.ExportedProgram) -> None:
    _confine_caches(program)
    _remove_idle_steps(program.graph)
    program.graph.eliminate_dead_code()
    program.graph_module.recompile()
