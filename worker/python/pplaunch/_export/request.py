"""What a source hands to a task, and what the task hands on to be written."""

import dataclasses
from typing import Any


@dataclasses.dataclass
class Request:
    task: str
    source: str
    model: Any
    example: Any = None
    dynamic_shapes: Any = None
    tokenizer: Any = None
    dropout: bool = True


@dataclasses.dataclass
class Result:
    program: Any
    summary: str
    # Further entries of extra/pplaunch.json, and further files beside it.
    record: dict[str, Any] = dataclasses.field(default_factory=dict)
    files: dict[str, str] = dataclasses.field(default_factory=dict)
