"""A plain generate() script. Usage: generation_peer.py MODEL NEW_TOKENS PROMPT...

It prints the first prompt's first token. Then, for each batch size on its input, it runs all the
prompts and prints the tokens per second.
"""

import sys
import time

import transformers


def main(name: str, new_tokens: str, *prompts: str) -> None:
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(name)

    def generate(batch: tuple[str, ...], count: int) -> tuple[list[str], int]:
        inputs = tokenizer(list(batch), padding=True, return_tensors="pt")
        made = model.generate(
            **inputs, max_new_tokens=count, do_sample=False, pad_token_id=tokenizer.pad_token_id
        )[:, inputs.input_ids.shape[1] :]
        return tokenizer.batch_decode(made), made.numel()

    print(generate(prompts[:1], 1)[0], flush=True)
    for size in map(int, sys.stdin):
        start = time.perf_counter()
        batches = (prompts[first : first + size] for first in range(0, len(prompts), size))
        tokens = sum(generate(batch, int(new_tokens))[1] for batch in batches)
        print(tokens / (time.perf_counter() - start), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
