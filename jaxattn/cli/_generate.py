"""`jaxattn generate`."""

import argparse
import contextlib
import dataclasses
import re
import sys
import warnings
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

import jaxattn as ja
from jaxattn.cli._draft import draft_loader, with_room
from jaxattn.cli._generate_flags import KV_DTYPES, sampling_options
from jaxattn.cli._monitor import Monitor
from jaxattn.cli._output import as_json, as_text
from jaxattn.cli._prompts import as_chat, as_plain, read_prompts
from jaxattn.cli._status import Status
from jaxattn.cli._text import StoppedStream, TextStream, detokenizer

# Flags that replace one of a checkpoint's generation settings.
_SETTINGS = {"repetition_penalty": "repetition_penalty", "min_p": "min_p", "stop": "stop_strings"}


def run(args: argparse.Namespace) -> int:
    if bool(args.prompts) == (args.prompts_file is not None):
        raise ValueError("give either a PROMPT or --prompts-file. See `jaxattn generate --help`.")
    if args.logprobs and not args.json:
        raise ValueError("--logprobs are printed only as JSON. Add --json.")
    if args.draft_tokens and args.draft is None:
        raise ValueError("--draft-tokens needs a draft. Add --draft ngram, or a model's name.")
    with _blame("--prompts-file"):
        texts = args.prompts or read_prompts(args.prompts_file)
    status = Status()
    try:
        with _warnings_as_lines(args, status):
            summary = _generate(args, texts, status)
    finally:
        status.clear()
    print(summary, file=sys.stderr)
    return 0


def _generate(args: argparse.Namespace, texts: list[str], status: Status) -> str:
    # These load Flax, which the other subcommands do without.
    from jaxattn import engine, models

    with _spelled_as_flags("temperature", "top_p", "min_p", "repetition_penalty", "seed"):
        sampling = engine.Sampling(**sampling_options(args))
    on_gpu = jax.default_backend() == "gpu"
    dtype = jnp.dtype(args.dtype or ("bfloat16" if on_gpu else "float32"))
    with _blame("--backend"):
        _check_backend_exists(args.backend, on_gpu)
    with _blame("--model"):
        status.update(f"Opening {args.model}")
        checkpoint = models.Checkpoint(args.model)
    with _blame("--sparse"):
        sparse = checkpoint.sparse_config(args.sparse)
    adapter = args.model if args.adapter is None and checkpoint.has_adapter else args.adapter
    with _blame("--model"):
        status.update("Loading the tokenizer")
        tokenizer = checkpoint.load_tokenizer()
    end_tokens = set(checkpoint.end_tokens)
    if args.chat or args.system is not None:
        end_tokens |= {tokenizer.eos_token_id} - {None}  # A turn ends with it.
        with _blame("--chat"):
            prompts = [as_chat(tokenizer, text, args.system) for text in texts]
    else:
        prompts = [as_plain(tokenizer, text) for text in texts]
    with _spelled_as_flags("max_new_tokens", "max_cache_tokens"):
        spec = engine.size_cache(
            checkpoint.config,
            prompts,
            sampling,
            max_cache_tokens=args.max_cache_tokens,
            dtype=dtype,
            kv_dtype=KV_DTYPES.get(args.kv_dtype),
            sparse=sparse,
        )
    if args.backend != "auto" or args.sparse is not None:
        with _blame("--backend" if args.sparse is None else "--sparse"):
            _trace_step(checkpoint.abstract_model(dtype=dtype), spec, args.backend)
    if adapter is not None:
        with _blame("--adapter"):
            models.Adapters.check(checkpoint.config, adapter, dtype=dtype)
    draft_tokens = args.draft_tokens or 4
    with _blame("--draft"):
        spec = spec if args.draft is None else with_room(spec, draft_tokens)
        load_draft = draft_loader(args.draft, tokenizer, spec)

    if args.as_program:
        engine.use_compilation_cache()
    loading = f"Loading {args.model} in {dtype}"
    status.show(loading)
    with _blame("--model"):
        model = checkpoint.load_model(
            dtype=dtype,
            base_only=True,
            progress=lambda done, total: status.update(f"{loading}: {done / total:.0%}"),
        )
    with _blame("--draft"):
        draft = load_draft()
    monitor, continues = Monitor(status), checkpoint.start_token is None
    served = engine.Engine(
        model,
        spec,
        end_tokens=end_tokens,
        start_token=checkpoint.start_token,
        adapters=adapter and models.Adapters.holding(model, {adapter: adapter}),
        backend=args.backend,
        on_compile=None if args.warm_up else monitor.on_compile,
        detokenize=detokenizer(tokenizer, continues) if args.stop else None,
        draft=draft,
        draft_tokens=draft_tokens,
    )
    if args.warm_up:
        served.warm_up(
            lambda done, total, what: status.show(f"Compiling {done + 1} of {total}: {what}"),
            persistent=False,
        )
    requests = [served.add(prompt, sampling, adapter=adapter) for prompt in prompts]
    tokens = monitor.tokens(served, requests)

    def streams(index: int) -> TextStream | StoppedStream:
        stream = TextStream(tokenizer, prompts[index] if continues else [])
        return StoppedStream(stream, args.stop) if args.stop else stream

    if args.json:
        logprobs = [sample.logprobs for request in requests for sample in request.samples]
        pieces = as_json(tokens, streams, args.n, logprobs if args.logprobs else None)
    else:
        pieces = as_text(tokens, streams, texts, args.n)
    for piece in pieces:
        status.output(piece)
    return monitor.summary(served, requests)


def _check_backend_exists(name: str, on_gpu: bool) -> None:
    if name != "auto":
        ja.backends.get(name)
    if name == "mosaic" and not on_gpu:
        raise ValueError("mosaic needs an NVIDIA GPU, and JAX sees none. Use --backend xla.")


def _trace_step(model: Callable[..., object], spec: ja.CacheSpec, backend: str) -> None:
    """Traces a model that has only shapes, so that a refusal comes before the weights load."""
    small = dataclasses.replace(spec, max_tokens=spec.page_size, max_seqs=1)
    manager = ja.CacheManager(small)
    cache, meta = manager.prepare(ja.KVCache.create(small), {}, pad_to=2, prefill=True)
    jax.eval_shape(
        lambda model, *args: model(*args, backend=backend), model, meta.positions, cache, meta
    )


@contextlib.contextmanager
def _warnings_as_lines(args: argparse.Namespace, status: Status) -> Iterator[None]:
    def show(message: Warning | str, *_: object, **__: object) -> None:
        status.clear()
        print("jaxattn: warning:", *str(message).split(), file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show
        warnings.filterwarnings("always", ".* is not applied")
        if any(
            getattr(args, name) is not None for name in ("temperature", "top_k", "top_p", "min_p")
        ):
            warnings.filterwarnings("ignore", ".* has do_sample=")
        for name, setting in _SETTINGS.items():
            if getattr(args, name) is not None:
                warnings.filterwarnings("ignore", f".* has {setting}=")
        yield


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
