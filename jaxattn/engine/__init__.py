"""Greedy generation for a batch of prompts that share one paged cache."""

from jaxattn.engine._generate import Token, generate
from jaxattn.engine._sizing import size_cache
from jaxattn.engine._step import GreedyStep

__all__ = ["GreedyStep", "Token", "generate", "size_cache"]
