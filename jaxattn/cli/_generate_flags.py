"""The arguments of `jaxattn generate`."""

import argparse
import contextlib
from typing import Any

from jaxattn.cli._prompts import text_argument

KV_DTYPES = {"fp8": "float8_e4m3fn", "int8": "int8", "nvfp4": "float4_e2m1fn"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    count: Any = {"type": _positive, "metavar": "N"}
    add = parser.add_argument_group("prompts").add_argument
    add("prompts", nargs="*", type=text_argument, metavar="PROMPT", help="text to continue")
    add("--prompts-file", metavar="FILE", help="a prompt per line, as text or .jsonl; - is stdin")
    add("--chat", action="store_true", help="apply the model's chat template")
    add("--system", type=text_argument, metavar="TEXT", help="a system prompt; implies --chat")

    add = parser.add_argument_group("model and cache").add_argument
    add("--model", required=True, metavar="NAME_OR_FOLDER", help="a model in safetensors")
    add("--adapter", metavar="NAME_OR_FOLDER", help="a LoRA adapter that PEFT saved")
    dtypes: Any = {"choices": ("float32", "bfloat16"), "dest": "dtype"}
    add("--dtype", **dtypes, help="default: bfloat16 on a GPU, else float32")
    add("--d", **dtypes, help=argparse.SUPPRESS)  # Its abbreviation, which `--draft` would take.
    add("--kv-dtype", choices=KV_DTYPES, help="store keys and values in 8 or 4 bits")
    add("--sparse", metavar="FILE_OR_JSON", help="a sparse attention config, in YAML or JSON")
    add("--backend", default="auto", metavar="B", help="see `jaxattn backends` (default: auto)")
    add("--max-cache-tokens", **count, help="its capacity (default: what 64 samples at once need)")
    add("--warm-up", action="store_true", help="compile every step first, for clean timings")
    add("--draft", metavar="ngram|MODEL", help="speculate from the text, or with a smaller model")
    add("--draft-tokens", **count, help="guesses for each step (default: 4)")

    summary = "Greedy by default. Any of the last five makes the default temperature 1."
    add = parser.add_argument_group("sampling", summary).add_argument
    add("--max-new-tokens", **count, default=64, help="per sample (default: 64)")
    add("--stop", action="append", type=text_argument, metavar="TEXT", help="end here; may repeat")
    add("--repetition-penalty", type=float, metavar="R", help="above 1 discourages earlier tokens")
    add("--temperature", type=float, metavar="T", help="0 is greedy")
    add("--top-k", **count, help="keep this many of the likeliest tokens")
    add("--top-p", type=float, metavar="P", help="keep the fewest with this much probability")
    add("--min-p", type=float, metavar="P", help="keep those with this share of the likeliest's")
    add("--seed", type=int, metavar="N", help="default: a random one")
    add("-n", **count, default=1, help="samples per prompt (default: 1)")

    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help='print a line of {"tokens", "text"} per prompt')
    add("--logprobs", action="store_true", help='with --json, add each token\'s "logprobs"')


def sampling_options(args: argparse.Namespace) -> dict[str, Any]:
    def among(*names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(args, name)) is not None}

    given = among("temperature", "top_k", "top_p", "min_p", "seed")
    default = {"temperature": 1.0} if given or args.n > 1 else {}
    stops = {"stop_strings": args.stop or ()}
    return default | given | among("n", "max_new_tokens", "repetition_penalty") | stops


def _positive(text: str) -> int:
    with contextlib.suppress(ValueError):
        if 0 < int(text) < 2**31:
            return int(text)
    raise argparse.ArgumentTypeError(
        f"must be a whole number of at least 1 and below 2**31, not {text!r}"
    )
