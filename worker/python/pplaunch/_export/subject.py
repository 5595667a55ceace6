"""What a task hands over for capture: a module, an example, and how to tell that the graph is right."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

# forward()'s arguments, by name and in its order.
Inputs = dict[str, Any]


@dataclasses.dataclass
class Subject:
    module: torch.nn.Module
    example: Inputs
    # In the form of torch.export's dynamic_shapes.
    sizes: Any
    # May change the captured program. Raises ExportError unless it then agrees with eager PyTorch,
    # and returns what was compared, in words.
    finish: Callable[[torch.export.ExportedProgram], str]
    # Further entries of extra/pplaunch.json, and further files beside it.
    record: dict[str, Any] = dataclasses.field(default_factory=dict)
    files: dict[str, str] = dataclasses.field(default_factory=dict)


def stand_in(model: torch.nn.Module, names: list[str], call: Callable[..., Any]) -> torch.nn.Module:
    """A module with the model's own parts, whose forward() takes these names and is `call`.

    A wrapper that held the model would put a prefix on every weight's and every layer's name.
    """

    def forward(self: torch.nn.Module, **inputs: Any) -> Any:
        return call(**inputs)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind) for name in ["self", *names]])
    vars(forward)["__signature__"] = signature
    module = type(type(model).__name__, (torch.nn.Module,), {"forward": forward})()
    for registry in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(module)[registry] = vars(model)[registry]
    return module


def is_transformers_model(model: torch.nn.Module) -> bool:
    """Does not import transformers, which other models do not need."""
    return any(base.__module__ == "transformers.modeling_utils" for base in type(model).__mro__)


@contextlib.contextmanager
def changed(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
