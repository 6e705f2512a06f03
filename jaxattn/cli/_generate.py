"""`jaxattn generate`."""

import argparse
import contextlib
import functools
import re
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxattn as ja
from jaxattn.cli._output import as_json, as_text
from jaxattn.cli._status import Status


def register(subparsers: Any) -> None:
    summary = "continue prompts greedily with a Hugging Face model"
    parser = subparsers.add_parser("generate", help=summary, description=summary)
    parser.set_defaults(run=run)
    add = parser.add_argument
    add(
        "prompts", nargs="+", type=_prompt, metavar="PROMPT", help="text; no chat template is added"
    )
    add("--model", required=True, metavar="NAME_OR_FOLDER", help="a model in safetensors")
    add(
        "--max-new-tokens", type=_positive, default=64, metavar="N", help="per prompt (default: 64)"
    )
    add("--dtype", choices=("float32", "bfloat16"), help="default: bfloat16 on a GPU, else float32")
    add("--backend", default="auto", metavar="B", help="see `jaxattn backends` (default: auto)")
    add(
        "--max-cache-tokens",
        type=_positive,
        metavar="N",
        help="the cache's capacity; prompts wait for room (default: what 64 prompts at once need)",
    )
    add("--json", action="store_true", help='print a line of {"tokens", "text"} per prompt')


def run(args: argparse.Namespace) -> int:
    status = Status()
    try:
        for text in _generate(args, status):
            status.output(text)
    finally:
        status.clear()
    return 0


def _generate(args: argparse.Namespace, status: Status) -> Iterator[str]:
    # These load Flax, which the other subcommands do without.
    from jaxattn import engine, models

    on_gpu = jax.default_backend() == "gpu"
    dtype = jnp.dtype(args.dtype or ("bfloat16" if on_gpu else "float32"))
    with _blame("--backend"):
        _check_backend_exists(args.backend, on_gpu)
    with _blame("--model"):
        status.update(f"Opening {args.model}")
        checkpoint = models.Checkpoint(args.model)
        status.update("Loading the tokenizer")
        tokenizer = checkpoint.load_tokenizer()
    prompts = [tokenizer.encode(prompt, verbose=False) for prompt in args.prompts]
    with _spelled_as_flags("max_new_tokens", "max_cache_tokens"):
        spec = engine.size_cache(
            checkpoint.config,
            prompts,
            max_new_tokens=args.max_new_tokens,
            max_cache_tokens=args.max_cache_tokens,
            dtype=dtype,
        )
    if args.backend != "auto":
        with _blame("--backend"):
            _check_backend_accepts(args.backend, spec, checkpoint.config.heads)

    loading = f"Loading {args.model} in {dtype}"
    status.show(loading)
    with _blame("--model"):
        model = checkpoint.load_model(
            dtype=dtype,
            progress=lambda done, total: status.update(f"{loading}: {done / total:.0%}"),
        )
    step = engine.GreedyStep(
        model,
        backend=args.backend,
        on_compile=lambda tokens: status.show(f"Compiling a {tokens}-token step"),
    )
    tokens = engine.generate(
        step,
        spec,
        prompts,
        max_new_tokens=args.max_new_tokens,
        end_tokens=checkpoint.end_tokens,
        start_token=checkpoint.start_token,
    )
    decode = functools.partial(
        tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    return as_json(tokens, decode) if args.json else as_text(tokens, decode, args.prompts)


def _check_backend_exists(name: str, on_gpu: bool) -> None:
    if name != "auto":
        ja.backends.get(name)
    if name == "mosaic" and not on_gpu:
        raise ValueError("mosaic needs an NVIDIA GPU, and JAX sees none. Use --backend xla.")


def _check_backend_accepts(name: str, spec: ja.CacheSpec, heads: int) -> None:
    """Plans a step on shapes alone, so that a refusal comes before the weights load."""
    small = ja.CacheSpec(
        layers=spec.layers,
        page_size=spec.page_size,
        max_seq_len=spec.page_size,
        max_encoder_len=spec.max_encoder_len and spec.page_size,
        max_seqs=1,
        dtype=spec.dtype,
    )

    def plan() -> ja.AttentionMetadata:
        cache = ja.KVCache.create(small, batch=1)
        valid, inputs = jnp.ones((1, spec.page_size), bool), jnp.ones(1, jnp.int32)
        meta = ja.metadata(
            cache, 0 * inputs, valid, encoder_lens=inputs if spec.max_encoder_len else None
        )
        return ja.plan(cache, meta, heads=heads, backend=name)

    jax.eval_shape(plan)


@contextlib.contextmanager
def _blame(flag: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        raise ValueError(f"{flag}: {error}") from error


@contextlib.contextmanager
def _spelled_as_flags(*keywords: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        message = re.sub("|".join(keywords), lambda m: "--" + m[0].replace("_", "-"), str(error))
        raise ValueError(message) from error


def _positive(text: str) -> int:
    with contextlib.suppress(ValueError):
        if int(text) > 0:
            return int(text)
    raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")


def _prompt(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("a prompt is empty; give it some text")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        encoding = sys.getfilesystemencoding()
        raise argparse.ArgumentTypeError(
            f"character {error.start + 1} is not valid {encoding}; convert the text to {encoding}"
        ) from None
    return text
