"""Calls torch.export, explains its failures, and answers questions about the captured program."""

import contextlib
import io
from typing import Any

import torch
from torch.utils import _pytree as pytree

from pplaunch._export.errors import explain
from pplaunch._export.progress import Progress

# forward()'s positional and keyword arguments.
Call = tuple[tuple[Any, ...], dict[str, Any]]

# The first row whose words occur in the error's type or text gives the advice.
_ADVICE = [
    (
        ("GuardOnDataDependent", "DataDependentOutput", "data-dependent"),
        "Python cannot branch on a tensor's values in a graph. Use torch.where or torch.cond there.",
    ),
    (
        ("numpy", "data pointer", "data_ptr"),
        "Only torch's operators are captured. Use them there, or move that part out of the model.",
    ),
    (
        ("Constraints violated", "dynamic_shapes"),
        "Make dynamic_shapes fit the model, or leave it out to have the sizes found.",
    ),
    (
        ("not a known type", "input type", "register_pytree"),
        "Let forward() take and return only tensors, numbers, tuples and dicts.",
    ),
    (("",), "Rewrite that line with plain tensor operators, or export only a part of the model."),
]


def capture(
    module: torch.nn.Module, call: Call, sizes: Any, progress: Progress, hint: str = ""
) -> torch.export.ExportedProgram:
    """`hint` is said after the advice, if capture fails."""
    # On some failures torch prints the whole graph so far.
    quiet = contextlib.redirect_stderr(io.StringIO())
    try:
        with progress.step("capturing"), contextlib.nullcontext() if progress.verbose else quiet:
            program = torch.export.export(module, *call, dynamic_shapes=sizes, strict=False)
    except Exception as error:
        text = f"{type(error).__name__} {error}"
        advice = next(advice for words, advice in _ADVICE if any(word in text for word in words))
        what = f"cannot capture {type(module).__name__}"
        raise explain(what, error, f"{advice} {hint}", module) from error
    if foreign := _foreign_operators(program):
        progress.note(
            f"the graph uses {', '.join(foreign)}. The worker has only LibTorch's own operators "
            "and torch.cond, and will refuse others."
        )
    return program


def _foreign_operators(program: torch.export.ExportedProgram) -> list[str]:
    regions = {"cond", "wrap_with_set_grad_enabled", "wrap_with_autocast"}
    found = set()
    for part in program.graph_module.modules():
        for node in part.graph.nodes:
            if isinstance(node.target, torch._ops.HigherOrderOperator):
                found |= {node.target.name()} - regions
            elif isinstance(node.target, torch._ops.OpOverload) and node.target.namespace != "aten":
                found.add(node.target.name())
    return sorted(found)


def input_nodes(program: torch.export.ExportedProgram) -> list[torch.fx.Node]:
    """One for each leaf of the call, tensor or not."""
    nodes = program.graph.find_nodes(op="placeholder")
    specs = program.graph_signature.input_specs
    return [node for node, spec in zip(nodes, specs, strict=True) if spec.target is None]


def is_free(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def accepts(program: torch.export.ExportedProgram, call: Call) -> bool:
    """Whether the call's sizes, none of the free ones below 2, meet all that capture assumed."""
    pairs = [
        (node.meta["val"], given)
        for node, given in zip(input_nodes(program), pytree.tree_leaves(call), strict=True)
        if isinstance(node.meta["val"], torch.Tensor | torch.SymInt)
    ]
    declared, given = zip(*pairs, strict=True)
    shapes = torch._guards.detect_fake_mode(declared).shape_env
    return bool(shapes.evaluate_guards_for_args(declared, given, ignore_static=False))
