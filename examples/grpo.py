"""GRPO on a tiny model: the engine samples, and optax trains the very same module.

The reward is the share of a sample's tokens that are even. It needs `pip install optax`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxattn as ja
from jaxattn.engine import Engine, Sampling
from jaxattn.models import Decoder, DecoderConfig

jax.config.update("jax_default_matmul_precision", "highest")  # for the check, on a GPU

PROMPTS, GROUP, PROMPT_LEN, NEW_TOKENS, ROUNDS = 2, 8, 6, 8, 15
sizes = dict(vocab_size=32, features=32, mlp_features=64, max_positions=32)
model = Decoder(DecoderConfig(**sizes, layers=2, heads=4, kv_heads=2, head_dim=8), rngs=nnx.Rngs(0))
spec = ja.CacheSpec(model.config.layer_specs, max_seq_len=32, max_seqs=16, dtype=model.dtype)
engine = Engine(model, spec)
optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)


@nnx.jit
def train(model, optimizer, tokens, valid, sampled_log_probs, advantages):
    def loss(model):
        logits, _ = model(tokens, None, ja.uncached(spec, valid))
        log_probs = -optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
        ratio = jnp.exp(log_probs[:, -NEW_TOKENS:] - sampled_log_probs)
        gain = jnp.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages)
        return -gain.mean(), ratio

    gradients, ratio = nnx.grad(loss, has_aux=True)(model)
    optimizer.update(model, gradients)
    return ratio


rng, history = np.random.default_rng(0), []
for turn in range(ROUNDS):
    prompts = [rng.integers(32, size=rng.integers(2, PROMPT_LEN + 1)) for _ in range(PROMPTS)]
    sampling = Sampling(max_new_tokens=NEW_TOKENS, temperature=1.0, n=GROUP, seed=turn)
    drawn = [(r.prompt, s) for r in engine.generate(prompts, sampling) for s in r.samples]

    padding = np.array([[PROMPT_LEN - len(prompt)] for prompt, _ in drawn])
    tokens = np.int32([[0] * (PROMPT_LEN - len(prompt)) + prompt + s.tokens for prompt, s in drawn])
    rewards = (tokens[:, -NEW_TOKENS:] % 2 == 0).mean(axis=1).reshape(PROMPTS, GROUP)
    advantages = jax.nn.standardize(rewards, epsilon=1e-4).reshape(-1, 1)

    valid = np.arange(tokens.shape[1]) >= padding
    log_probs = np.float32([s.logprobs for _, s in drawn])
    ratio = train(model, optimizer, tokens, valid, log_probs, advantages)
    np.testing.assert_allclose(ratio, 1, atol=1e-4)  # Training saw what sampling saw.
    engine.set_weights(model)
    history.append(rewards.mean())

print("reward:", *(f"{reward:.2f}" for reward in history))
assert np.mean(history[-3:]) > 0.85 > 0.65 > history[0]
