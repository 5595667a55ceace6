"""The generate task: one graph for prefill and decode, with the key-value cache passed in and out.

It knows no architecture. One eager call shows what the model caches, and the model is then handed a
cache whose tensors are the graph's inputs.
"""

import inspect
import json
from typing import Any

import torch
from transformers import cache_utils

from pplaunch._export import check, trim
from pplaunch._export.errors import ExportError
from pplaunch._export.progress import Progress
from pplaunch._export.subject import Inputs, Subject, stand_in

_DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16", torch.float64: "F64"}


class _GivenLayer(cache_utils.DynamicLayer):
    """One layer's past. It is kept whole even under a sliding window, which the mask applies."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, length: int) -> None:
        super().__init__()
        self.lazy_initialization(keys, values)
        self.keys, self.values = keys, values
        self._length = length

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **more: Any) -> Any:
        self._length = self._length + keys.shape[2]
        return super().update(keys, values, *args, **more)

    def get_seq_length(self) -> int:
        return self._length


def _call(model: Any, input_ids: Any, attention_mask: Any, position_ids: Any, cache: Any) -> Any:
    """Calls the model as generate() does."""
    taken = inspect.signature(model.forward).parameters
    optional = {"position_ids": position_ids, "logits_to_keep": 1}
    return model.forward(
        input_ids=input_ids,
        attention_mask=attention_mask,
        past_key_values=cache,
        use_cache=True,
        return_dict=True,
        **{name: value for name, value in optional.items() if name in taken},
    )


def _step(model: Any, input_ids: Any, attention_mask: Any, position_ids: Any, cache: Any) -> Any:
    rows, past = input_ids.shape[0], cache[0].shape[2]
    torch._check(attention_mask.shape[1] == past + input_ids.shape[1])
    for tensor in cache:
        torch._check(tensor.shape[0] == rows)
        torch._check(tensor.shape[2] == past)
    given = cache_utils.DynamicCache()
    given.layers = [_GivenLayer(*cache[i : i + 2], past) for i in range(0, len(cache), 2)]
    logits = _call(model, input_ids, attention_mask, position_ids, given).logits
    return logits[:, -1], *(part for layer in given.layers for part in (layer.keys, layer.values))


def _tokens(vocabulary: int, lengths: list[int]) -> Inputs:
    width = max(lengths)
    mask = (torch.arange(width) >= width - torch.tensor(lengths)[:, None]).long()
    return {
        "input_ids": torch.randint(vocabulary, mask.shape),
        "attention_mask": mask,
        "position_ids": (mask.cumsum(1) - 1).clamp(min=0),
    }


def subject(model: Any, tokenizer: Any, progress: Progress) -> Subject:
    vocabulary = model.get_input_embeddings().num_embeddings
    seen = _call(model, **_tokens(vocabulary, [3]), cache=None)
    parts = [part for layer in seen.past_key_values.layers for part in (layer.keys, layer.values)]

    def cache(rows: int, past: int) -> list[torch.Tensor]:
        return [part.new_zeros(rows, part.shape[1], past, part.shape[3]) for part in parts]

    example = _tokens(vocabulary, [3, 3])
    example["attention_mask"] = torch.ones(2, 7, dtype=torch.long)
    example["position_ids"] += 4
    example["cache"] = cache(2, 4)
    auto = torch.export.Dim.AUTO
    sizes: dict[str, Any] = {name: {0: auto, 1: auto} for name in example}
    sizes["cache"] = [{0: auto, 2: auto} for _ in parts]

    def finish(program: torch.export.ExportedProgram) -> str:
        trim.confine_caches(program)
        trim.remove_idle_steps(program)
        for lengths in ([6, 2, 5], [1]):
            inputs = _tokens(vocabulary, lengths)
            ours, theirs = cache(len(lengths), 0), None
            for _ in range(2):
                logits, *ours = check.run(program, inputs | {"cache": ours})
                eager = _call(model, **inputs, cache=theirs)
                check.compare("the logits", logits, eager.logits[:, -1])
                theirs = eager.past_key_values
                inputs = {
                    "input_ids": eager.logits[:, -1:].argmax(2),
                    "attention_mask": torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1),
                    "position_ids": inputs["position_ids"][:, -1:] + 1,
                }
        return "prefill and decode"

    eos = model.generation_config.eos_token_id
    eos = [] if eos is None else [eos] if isinstance(eos, int) else list(eos)
    pad = model.generation_config.pad_token_id
    record = {
        "context": model.config.max_position_embeddings,
        "vocabulary": seen.logits.shape[-1],
        "eos_token_ids": eos,
        "pad_token_id": next(i for i in [pad, *eos, 0] if i is not None and 0 <= i < vocabulary),
        "cache": [
            {"dtype": _DTYPES[part.dtype], "heads": part.shape[1], "head_size": part.shape[3]}
            for part in parts
        ],
        "chat_template": tokenizer and tokenizer.chat_template,
        "special_tokens": tokenizer.special_tokens_map if tokenizer else {},
    }
    files = {"tokenizer.json": tokenizer.backend_tokenizer.to_str()} if tokenizer else {}
    module = stand_in(model, list(example), lambda **inputs: _step(model, **inputs))
    return Subject(module, example, sizes, finish, {"generation": record}, files)
