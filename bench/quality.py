"""What sparse attention and narrow pages cost in quality: `python -m bench.quality`.

Each prompt hides a five-digit key in filler text, and ends by asking for it. Every run is then fed
the same tokens: the key, followed by what the dense model says next. The key is *retrieved* if each
of its tokens was the run's top choice, which is when greedy decoding would give it. *Agreement* is
the share of all those places at which the top choice was the dense model's.
"""

import argparse
import dataclasses
import importlib
import json
import pathlib
import random
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jaxattn as ja
from bench.results import write_atomically
from jaxattn.engine import calibrate
from jaxattn.models import Checkpoint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALGORITHMS = "rocket", "streaming", "skip_softmax"
PAGES = {"fp8": "float8_e4m3fn", "int8": "int8", "nvfp4": "float4_e2m1fn"}
FED = 24  # Tokens after each prompt.
_WORDS = (
    ("The miller", "A sailor", "Our neighbour", "The old teacher", "A child", "The baker"),
    ("mended", "painted", "carried", "sold", "found", "borrowed", "cleaned"),
    ("a wooden boat", "the garden gate", "a heavy basket", "the red lantern", "a copper pot"),
    ("before dawn.", "near the river.", "after the storm.", "at the market.", "in the spring."),
)

Tokens = list[int]


def passkey(tokenizer: Any, length: int, depth: float, rng: random.Random) -> tuple[Tokens, Tokens]:
    """A prompt of `length` tokens with its key `depth` of the way in, and the right answer."""
    key = rng.randrange(10_000, 100_000)

    def encode(text: str) -> Tokens:
        return tokenizer.encode(text, add_special_tokens=False)

    def filler(tokens: int) -> Tokens:
        text: Tokens = []
        while len(text) < tokens:
            text += encode(" " + " ".join(map(rng.choice, _WORDS)))
        return text[: tokens - 1] + text[-1:]

    head = encode("A pass key is hidden in this story. Find it.\n")
    needle = encode(f" The pass key is {key}. Remember it: {key} is the pass key.")
    tail = encode("\nWhat is the pass key? The pass key is")
    room = length - len(head + needle + tail)
    before = min(max(round(room * depth), 1), room - 1)
    return head + filler(before) + needle + filler(room - before) + tail, encode(f" {key}")


def settings(algorithm: str, context: int) -> Iterator[tuple[int, ja.sparse.Config]]:
    """Each point's place on the plot's axis, and its config."""
    for budget, factor in zip((context // n for n in (8, 4, 2)), (10, 100, 1000), strict=True):
        if algorithm == "rocket":  # Blocks are to the budget as in the defaults.
            yield budget, ja.sparse.RocketConfig(prompt_budget=budget, topk=budget // 32)
        elif algorithm == "streaming":
            yield budget, ja.sparse.StreamingConfig(sink_tokens=4, window_size=budget - 4)
        else:
            yield factor, ja.sparse.SkipSoftmaxConfig(threshold_scale_factor=factor)


def page_formats(model: Any, plain: ja.CacheSpec, samples: list[Tokens]) -> dict[str, ja.CacheSpec]:
    specs = {}
    for name, kv_dtype in PAGES.items():
        specs[name] = dataclasses.replace(plain, kv_dtype=kv_dtype)
        if name != "int8":
            specs[f"{name}, calibrated"] = calibrate(model, specs[name], samples)
    return specs


def top_choices(
    model: Any, spec: ja.CacheSpec, prompts: list[Tokens], fed: list[Tokens]
) -> np.ndarray:
    """`[prompts, FED]`. Where `fed` runs out, the model is fed its own choice."""
    count = len(prompts)
    cache, manager = ja.KVCache.create(spec), ja.CacheManager(spec)

    def step(new: dict[int, Tokens]) -> Tokens:
        nonlocal cache
        cache, meta = manager.prepare(cache, {seq: len(ids) for seq, ids in new.items()})
        tokens = np.concatenate(list(new.values()), dtype=np.int32)
        tokens = meta.pad(tokens)
        best, cache = _step(model, tokens, cache, meta)
        return best.tolist()[: len(new)]

    chosen = []
    for seq, prompt in enumerate(prompts):
        manager.add(seq, prompt, max_reuse=0)
        chosen.append(step({seq: prompt}))
    for place in range(FED - 1):
        new = {seq: fed[seq][place : place + 1] or chosen[seq][-1:] for seq in range(count)}
        for own, token in zip(chosen, step(new), strict=True):
            own.append(token)
    return np.array(chosen)


@jax.jit(donate_argnums=2)
def _step(model: Any, tokens: Any, cache: ja.KVCache, meta: ja.AttentionMetadata) -> Any:
    logits, cache = model(tokens, cache, meta, rows=meta.last_rows)
    return logits.argmax(axis=-1), cache


def score(chosen: np.ndarray, dense: np.ndarray, answers: list[Tokens]) -> dict[str, Any]:
    found = [row[: len(key)] == key for row, key in zip(chosen.tolist(), answers, strict=True)]
    return {"retrieved": found, "agreement": float(np.mean(chosen == dense))}


def measure(results: dict[str, Any], algorithms: list[str], path: pathlib.Path) -> None:
    """Adds the algorithms that `results` lacks, and saves it after each."""
    checkpoint, rng = Checkpoint(results["model"]), random.Random(0)
    model, tokenizer = checkpoint.load_model(), checkpoint.load_tokenizer()
    pairs = [passkey(tokenizer, results["context"], depth, rng) for depth in results["depths"]]
    prompts, answers = ([pair[i] for pair in pairs] for i in (0, 1))
    context = results["context"]
    sizes = {"max_seq_len": context + FED, "max_seqs": len(prompts), "max_step_tokens": context}
    plain = ja.CacheSpec(model.config.layer_specs, **sizes, dtype=model.dtype)
    if "dense" not in results:
        dense = top_choices(model, plain, prompts, answers)
        results["dense"] = score(dense, dense, answers) | {"choices": dense.tolist()}
        print("dense", results["dense"]["retrieved"], flush=True)
    dense = np.array(results["dense"]["choices"])
    fed = [key + row[len(key) :] for key, row in zip(answers, dense.tolist(), strict=True)]
    for algorithm in algorithms:
        specs: dict[Any, ja.CacheSpec]
        if algorithm == "pages":  # Calibrated on other prompts than it is scored on.
            specs = page_formats(model, plain, [passkey(tokenizer, context, 0.5, rng)[0]])
        else:
            configs = settings(algorithm, context)
            specs = {x: dataclasses.replace(plain, sparse=config) for x, config in configs}
        points = []
        for x, spec in specs.items():
            points.append({"x": x} | score(top_choices(model, spec, prompts, fed), dense, answers))
            print(algorithm, points[-1], flush=True)
        results[algorithm] = points
        write_atomically(path, json.dumps(results))


def draw(results: dict[str, Any], path: pathlib.Path) -> None:
    figure = importlib.import_module("matplotlib.figure").Figure((8, 5.5), layout="constrained")
    grid = figure.subplots(2, 2, sharex="col", sharey="row")
    count = len(results["depths"])
    figure.suptitle(f"{results['model']}: {count} prompts of {results['context']} tokens")
    measures = {
        f"Keys retrieved, of {count}": lambda point: sum(point["retrieved"]),
        "Agreement with dense (%)": lambda point: 100 * point["agreement"],
    }
    for row, (label, value) in zip(grid, measures.items(), strict=True):
        row[0].set_ylabel(label)
        for axes in row:
            axes.axhline(value(results["dense"]), color="grey", linestyle=":", label="dense")
            axes.set_xscale("log")
            axes.minorticks_off()
        for number, algorithm in enumerate(ALGORITHMS):
            if points := results.get(algorithm):
                axes, xs = row[int(algorithm == "skip_softmax")], [p["x"] for p in points]
                axes.plot(xs, [*map(value, points)], f"C{number}{'os^'[number]}-", label=algorithm)
                axes.set_xticks(xs, map(str, xs))
    grid[0, 0].set_ylim(-0.05 * count, 1.05 * count)
    labels = "Budget (tokens kept)", "threshold_scale_factor (higher skips more)"
    for axes, label in zip(grid[1], labels, strict=True):
        axes.set_xlabel(label)
        axes.legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.quality", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--context", type=int, default=1024, help="tokens in a prompt")
    parser.add_argument("--prompts", type=int, default=6, help="at evenly spaced depths")
    everything = *ALGORITHMS, "pages"
    parser.add_argument("--only", nargs="+", choices=everything, default=everything)
    parser.add_argument("--resume", action="store_true", help="keep the results already in --out")
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("bench/out"))
    args = parser.parse_args()
    if args.context < 256 or args.prompts < 1:
        parser.error("--context must be at least 256, and --prompts at least 1.")
    depths = [(n + 0.5) / args.prompts for n in range(args.prompts)]
    results = {"model": args.model, "context": args.context, "depths": depths}
    path = args.out / "sparse-quality.json"
    if args.resume and path.exists():
        saved = json.loads(path.read_text())
        if saved | results != saved:
            parser.error(f"{path} has another model, context or prompts. Leave out --resume.")
        results = saved
    args.out.mkdir(parents=True, exist_ok=True)
    if missing := [algorithm for algorithm in args.only if algorithm not in results]:
        measure(results, missing, path)
    draw(results, path.with_suffix(".png"))


if __name__ == "__main__":
    main()
