"""`pplaunch export`, once the launcher has checked its options."""

import argparse
import json
import os


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("source")
    parser.add_argument("-o", "--output", required=True)
    parser.add_argument("--task", choices=["generate", "train"], required=True)
    parser.add_argument("--dtype", default="auto")
    options = parser.parse_args(arguments)
    import torch
    import transformers

    from pplaunch._export import generation
    from pplaunch._export.progress import Progress
    from pplaunch._export.subject import Subject, stand_in

    config = transformers.AutoConfig.from_pretrained(options.source)
    kind = getattr(transformers, config.architectures[0])
    model = kind.from_pretrained(options.source, dtype=options.dtype).train(options.task == "train")
    with torch.set_grad_enabled(options.task == "train"):
        if options.task == "generate":
            tokenizer = None
            if not os.path.isdir(options.source) or os.path.exists(f"{options.source}/tokenizer.json"):
                tokenizer = transformers.AutoTokenizer.from_pretrained(options.source)
            subject = generation.subject(model, tokenizer, Progress(False))
        else:
            names = ["input_ids", "attention_mask", "labels"]
            example = {name: torch.ones(2, 5, dtype=torch.long) for name in names}
            module = stand_in(
                model, names, lambda **inputs: {"loss": model.forward(**inputs, use_cache=False).loss}
            )
            auto = torch.export.Dim.AUTO
            subject = Subject(module, example, {n: {0: auto, 1: auto} for n in names}, lambda _: "")
        program = torch.export.export(subject.module, (), subject.example, dynamic_shapes=subject.sizes)
        subject.finish(program)
    record = {"version": 1, "task": options.task, "source": options.source} | subject.record
    files = {"pplaunch.json": json.dumps(record)} | subject.files
    with open(options.output, "wb") as file:
        torch.export.save(program, file, extra_files=files)
    return 0
