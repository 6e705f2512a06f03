"""Evaluates SmolLM2 with `Engine.score`: a multiple-choice task, and rolling perplexity."""

import numpy as np

import jaxattn as ja
from jaxattn.engine import Engine
from jaxattn.models import Checkpoint

PREAMBLE = "These are simple questions about the world, and each has one short, true answer.\n\n"
QUESTIONS = [  # Each with its choices, and the index of the right one.
    ("What is the capital of France?", ["Madrid", "Paris", "The Hague"], 1),
    ("What do bees make?", ["Honey", "Paper clips", "Glass"], 0),
    ("Which planet do people live on?", ["Neptune", "Mercury", "Earth"], 2),
]
TEXT = (
    "The harbour town wakes before the sun does. Boats leave on the morning tide, and the market "
    "opens when the first of them comes back. By noon the fish is sold, the nets are drying on "
    "the wall, and the crews sit outside the inn to argue about the weather. Nobody has ever won "
    "that argument, but the loser pays for lunch. In the evening the lamps are lit one by one."
)
WINDOW, STRIDE = 64, 16

checkpoint = Checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
model, tokenizer = checkpoint.load_model(dtype="float32"), checkpoint.load_tokenizer()
spec = ja.CacheSpec(model.config.layer_specs, max_seq_len=WINDOW, max_seqs=8, dtype=model.dtype)
engine = Engine(model, spec)

# Only each choice is scored, so the choices share their question's pages.
prompts, starts = [], []
for question, choices, _ in QUESTIONS:
    context = tokenizer.encode(f"{PREAMBLE}Question: {question}\nAnswer:")
    prompts += [context + tokenizer.encode(f" {x}", add_special_tokens=False) for x in choices]
    starts += [len(context)] * len(choices)
choice_scores = np.reshape([x.sum() for x in engine.score(prompts, start=starts)], (-1, 3))
accuracy = np.mean(choice_scores.argmax(axis=1) == [right for *_, right in QUESTIONS])
print(f"Accuracy {accuracy:.0%}, with {engine.stats().hit_rate:.0%} of the tokens reused.")
assert accuracy == 1 and engine.stats().hit_rate > 0.4

# Every token but the first is scored once, after at least WINDOW - STRIDE others if it has them.
ids = tokenizer.encode(TEXT)
ends = [*range(WINDOW, len(ids), STRIDE), len(ids)]
windows = [ids[max(end - WINDOW, 0) : end] for end in ends]
starts = [len(window) - new for window, new in zip(windows, np.diff([1, *ends]), strict=True)]
token_scores = np.concatenate(engine.score(windows, start=starts))
print(f"Perplexity {np.exp(-token_scores.mean()):.2f}, over {token_scores.size} tokens.")
assert token_scores.size == len(ids) - 1
