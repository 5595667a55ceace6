"""What generation needs beside the graph: the tokenizer, and the tokens that end and pad a text."""

from typing import Any

from pplaunch._export.errors import ExportError
from pplaunch._export.progress import Progress

# Where tokenizers tend to differ: spaces at the ends, other scripts, digits and line ends.
_TRIALS = ["The capital of France is", " two  spaces ", "Grüße, 世界 🙂\n\t1234.5", "a"]

# What generate() applies from a generation_config, each with the value that does nothing.
_NOT_APPLIED = {
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "num_beams": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "bad_words_ids": [],
    "sequence_bias": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "stop_strings": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
}


def tokenizer_files(tokenizer: Any, progress: Progress) -> dict[str, str]:
    if tokenizer is not None and not hasattr(tokenizer, "special_tokens_map"):
        raise ExportError(
            f"expected a tokenizer of transformers or None, but found a {type(tokenizer).__name__}."
        )
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        cause = (
            "there is no tokenizer"
            if tokenizer is None
            else f"the tokenizers library cannot run {type(tokenizer).__name__}"
        )
        progress.note(f"{cause}, so the file will take and give only token ids.")
        return {}
    # transformers sets these for each call, over whatever was saved or last used.
    copy = type(backend).from_str(backend.to_str())
    copy.no_padding()
    copy.no_truncation()
    for text in _TRIALS:
        if copy.encode(text).ids != tokenizer(text).input_ids:
            progress.note(
                f"{type(tokenizer).__name__} encodes {text!r} with Python code of its own, so the "
                "file will take and give only token ids."
            )
            return {}
    return {"tokenizer.json": copy.to_str()}


def record(model: Any, tokenizer: Any, vocabulary: int) -> dict[str, Any]:
    """These entries of the "generation" record."""
    config = model.generation_config
    eos = config.eos_token_id
    eos = [] if eos is None else [eos] if isinstance(eos, int) else list(eos)
    # Padding is masked, so any token will do that the embedding has.
    pads = [config.pad_token_id, *eos, 0]
    template = getattr(tokenizer, "chat_template", None)
    special = getattr(tokenizer, "special_tokens_map", {})
    return {
        "eos_token_ids": eos,
        "pad_token_id": next(pad for pad in pads if pad is not None and 0 <= pad < vocabulary),
        "chat_template": template.get("default") if isinstance(template, dict) else template,
        "special_tokens": {name: text for name, text in special.items() if isinstance(text, str)},
    }


def note_differences(config: Any, progress: Progress) -> None:
    def settings(idle: dict[str, Any]) -> list[str]:
        values = {name: getattr(config, name, None) for name in idle}
        return [f"{name}={x}" for name, x in values.items() if x not in (None, idle[name])]

    if ignored := settings(_NOT_APPLIED):
        progress.note(
            f"the model's generation_config sets {', '.join(ignored)}. pplaunch does not apply "
            "that, so its text can differ from generate()'s."
        )
    if config.do_sample:
        asked = ", ".join(settings({"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0}))
        progress.note(
            f"the model's generation_config asks for sampling{f' ({asked})' if asked else ''}. "
            "pplaunch is greedy unless it is given --temperature or --top-p."
        )
