"""Makes up inputs for a model of transformers, from the names that its forward() takes."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from pplaunch._export.errors import ExportError

_ROWS = 2
_LENGTH = 8
_TARGET_LENGTH = 6
_OWN_EXAMPLE = "For others, return the model and an example from FILE.py:FUNCTION."


class _Maker:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.config = model.config
        self.random = torch.Generator().manual_seed(0)
        self.by_name: dict[str, Callable[[], torch.Tensor]] = {
            "input_ids": lambda: self.ids(_LENGTH),
            "attention_mask": lambda: self.mask(_LENGTH),
            "token_type_ids": lambda: torch.zeros(_ROWS, _LENGTH, dtype=torch.long),
            "position_ids": lambda: torch.arange(_LENGTH).repeat(_ROWS, 1),
            "decoder_input_ids": lambda: self.ids(_TARGET_LENGTH),
            "decoder_attention_mask": lambda: self.mask(_TARGET_LENGTH),
            "pixel_values": self.images,
            "input_values": lambda: self.numbers(16000),
            "input_features": self.spectrograms,
            "labels": self.labels,
        }

    def below(self, limit: int, *sizes: int) -> torch.Tensor:
        return torch.randint(limit, (_ROWS, *sizes), generator=self.random)

    def numbers(self, *sizes: int) -> torch.Tensor:
        return torch.randn(_ROWS, *sizes, generator=self.random).to(self.model.dtype)

    def ids(self, length: int) -> torch.Tensor:
        return self.below(self.config.get_text_config().vocab_size, length)

    def mask(self, length: int) -> torch.Tensor:
        return (torch.arange(length) < length - 2 * torch.arange(_ROWS)[:, None]).long()

    def images(self) -> torch.Tensor:
        config = getattr(self.config, "vision_config", self.config)
        size = getattr(config, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        return self.numbers(getattr(config, "num_channels", 3), *sides)

    def spectrograms(self) -> torch.Tensor:
        return self.numbers(self.config.num_mel_bins, 2 * self.config.max_source_positions)

    def labels(self) -> torch.Tensor:
        head = type(self.model).__name__
        classes = self.config.num_labels
        if head.endswith("ForTokenClassification"):
            return self.below(classes, _LENGTH)
        if not head.endswith("Classification"):
            return self.ids(_TARGET_LENGTH if self.config.is_encoder_decoder else _LENGTH)
        if classes == 1:
            return self.numbers()
        if self.config.problem_type in ("regression", "multi_label_classification"):
            return self.below(2, classes).to(self.model.dtype)
        return self.below(classes)


def _usual_names(model: Any, task: str, taken: Any) -> list[str]:
    names = [model.main_input_name]
    if names == ["input_ids"] and "attention_mask" in taken:
        names.append("attention_mask")
    if task == "train":
        names.append("labels")
    elif model.config.is_encoder_decoder and "decoder_input_ids" in taken:
        names.append("decoder_input_ids")
    return names


def make(model: Any, task: str, names: list[str] | None) -> dict[str, torch.Tensor]:
    """`names` are the user's choice, if any."""
    kind = type(model).__name__
    taken = inspect.signature(model.forward).parameters
    if task == "train" and "labels" not in taken:
        raise ExportError(
            f"{kind} takes no labels, so it has no loss to train on. Wrap it in a module that "
            "returns one, and export FILE.py:FUNCTION."
        )
    maker = _Maker(model)
    possible = [name for name in maker.by_name if name in taken]
    names = names or _usual_names(model, task, taken)
    if unknown := [name for name in names if name not in possible]:
        raise ExportError(
            f"export cannot make the input {unknown[0]!r} for {kind}. --inputs may name "
            f"{', '.join(possible) or 'nothing here'}. {_OWN_EXAMPLE}"
        )
    if task == "train" and "labels" not in names:
        raise ExportError("the loss needs labels. Add them to --inputs.")
    return {name: maker.by_name[name]() for name in names}
