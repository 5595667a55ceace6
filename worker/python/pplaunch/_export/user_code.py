"""The source FILE.py:FUNCTION. The function returns a module, an example, and perhaps its sizes."""

import argparse
import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from pplaunch._export import weights
from pplaunch._export.errors import ExportError, explain
from pplaunch._export.preparation import is_from_transformers
from pplaunch._export.progress import Progress
from pplaunch._export.request import Request


def _call(file: str, name: str) -> Any:
    # As for a script, its neighbours can be imported. Unlike a script, it is not __main__.
    path = Path(file).resolve()
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location("__pplaunch_source__", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    arguments, sys.argv = sys.argv, [file]
    try:
        spec.loader.exec_module(module)
        function = getattr(module, name, None)
        if callable(function):
            return function()
    except (Exception, SystemExit) as error:
        advice = "It is imported as a module, and the function is called without arguments."
        raise explain(f"{file}:{name} failed", error, advice) from error
    finally:
        sys.argv = arguments
    own = [key for key, x in vars(module).items() if getattr(x, "__module__", "") == spec.name]
    raise ExportError(f"{file} has no function {name}. It defines {weights.some(own) or 'none'}.")


def _chosen(example: Any, names: list[str]) -> dict[str, Any]:
    if not isinstance(example, Mapping):
        raise ExportError("--inputs chooses by name, so the function must give a dict of inputs.")
    if unknown := set(names) - set(example):
        raise ExportError(
            f"--inputs names {weights.some(unknown)}, but the example has {', '.join(example)}."
        )
    return {name: example[name] for name in names}


def _cast(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Tables that transformers computes, such as rotary frequencies, keep their type."""
    tables = [
        (part, name, buffer)
        for inner in filter(is_from_transformers, model.modules())
        for part in inner.modules()
        for name, buffer in part.named_buffers(recurse=False, remove_duplicate=False)
        if name in part._non_persistent_buffers_set
    ]
    model.to(dtype)
    for part, name, buffer in tables:
        setattr(part, name, buffer)


def load(request: Request, options: argparse.Namespace, progress: Progress) -> None:
    file, _, name = request.source.rpartition(":")
    found = _call(file, name)
    parts = found if isinstance(found, tuple | list) else (found,)
    if len(parts) not in (2, 3) or not isinstance(parts[0], torch.nn.Module):
        kinds = ", ".join(type(part).__name__ for part in parts)
        raise ExportError(f"{request.source} must return (module, example), but gave ({kinds}).")
    request.model, request.example, request.dynamic_shapes = (*parts, None)[:3]
    if request.task == "generate":
        request.example, request.tokenizer = None, request.example
    if options.inputs:
        request.example = _chosen(request.example, options.inputs)
    if options.dtype:
        dtype = getattr(torch, options.dtype)
        _cast(request.model, dtype)
        example = request.example
        request.example = pytree.tree_map_only(
            torch.Tensor,
            lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor,
            dict(example) if isinstance(example, Mapping) else example,
        )
    if options.weights:
        weights.assign(request.model, options.weights)
