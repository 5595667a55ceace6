"""Runs a captured graph as the worker does, and compares results with eager PyTorch's."""

from typing import Any

import torch
from torch.utils import _pytree as pytree

from pplaunch._export.errors import ExportError
from pplaunch._export.subject import Inputs


def run(program: torch.export.ExportedProgram, inputs: Inputs) -> list[Any]:
    """The flat outputs. Unlike program.module(), this lets a size be 0 or 1."""
    stored = program.state_dict | program.constants
    given = iter(pytree.tree_leaves(inputs))
    specs = program.graph_signature.input_specs
    arguments = [next(given) if spec.target is None else stored[spec.target] for spec in specs]
    return list(program.graph_module(*arguments))


def compare(what: str, found: Any, expected: Any) -> None:
    if not torch.allclose(found, expected, atol=1e-4 * expected.abs().max().item()):
        raise ExportError(f"{what} differ")
