"""Generates text with every attention launch run from its PTX, and compares it with `xla`'s.

    python -m tests.ptx.generate [--gpu h100] [--model NAME] [--max-new-tokens 4] [PROMPT]

The prompt is a chat's first turn, the model is in bfloat16, sampling is greedy, and the kernels are
those of the whole card. The exit status is 1 if the tokens differ, or if a layer's attention did
not come from a kernel.
"""

import argparse
import collections
import sys
import time

import jax
import jax.numpy as jnp

from jaxattn import engine, models
from jaxattn.cli._prompts import as_chat
from jaxattn.testing import GPUS
from tests.ptx.card import run_ptx


def generate(checkpoint, model, prompt, sampling, backend):
    """The new tokens, and their log-probabilities."""
    spec = engine.size_cache(checkpoint.config, [prompt], sampling, dtype=model.dtype)
    served = engine.Engine(model, spec, end_tokens=checkpoint.end_tokens, backend=backend)
    request = served.add(prompt, sampling)
    tokens = list(served.stream(request))
    return [token.id for token in tokens], [token.logprob for token in tokens]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument("--gpu", choices=GPUS, default="h100")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-new-tokens", type=int, default=4)
    args = parser.parse_args(argv)

    checkpoint, gpu = models.Checkpoint(args.model), GPUS[args.gpu]
    tokenizer, model = checkpoint.load_tokenizer(), checkpoint.load_model(dtype=jnp.bfloat16)
    sampling = engine.Sampling(max_new_tokens=args.max_new_tokens)
    job = checkpoint, model, as_chat(tokenizer, args.prompt, None), sampling

    def report(name, tokens, logprobs):
        shown = " ".join(f"{each:.3f}" for each in logprobs)
        print(
            f"{name}: {tokenizer.decode(tokens)!r} {tokens}, log-probabilities {shown}", flush=True
        )
        return tokens

    wanted, start = report("xla", *generate(*job, "xla")), time.monotonic()
    with run_ptx(args.gpu, sms=gpu.sms) as recording:
        got = report(f"{gpu.arch} PTX", *generate(*job, "mosaic"))
    launches = collections.Counter(launch.name for launch in recording.launches)
    instructions = sum(launch.instructions for launch in recording.launches)
    print(
        f"{dict(launches)}: {instructions:,} warp instructions in {time.monotonic() - start:.0f} s"
    )

    if launches["paged_prefill"] + launches["paged_decode"] < checkpoint.config.layers * len(got):
        sys.exit("FAILED: there are fewer attention launches than layers × tokens.")
    if got != wanted:
        sys.exit("FAILED: the tokens differ.")
    print("The tokens are the same.")


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    main()
