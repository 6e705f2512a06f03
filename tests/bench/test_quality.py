"""The prompts and the scores of the quality plot."""

import random
import types

import numpy as np

from bench import quality


def test_a_prompt_has_its_length_and_its_key_at_the_depth():
    tokenizer = types.SimpleNamespace(encode=lambda text, **_: list(text.encode()))
    prompt, answer = quality.passkey(tokenizer, 4000, 0.75, random.Random(0))
    assert len(prompt) == 4000
    assert abs(bytes(prompt).index(bytes(answer)) - 3000) < 100


def test_a_key_counts_only_if_it_is_whole():
    dense, chosen = np.array([[1, 2, 3], [4, 5, 6]]), np.array([[1, 2, 0], [4, 0, 6]])
    scored = quality.score(chosen, dense, [[1, 2], [4, 5]])
    assert scored == {"retrieved": [True, False], "agreement": 4 / 6}
