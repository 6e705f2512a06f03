"""An RL rollout: several samples of each prompt and their log-probabilities, in one jitted loop.

Each prompt is computed once. Its samples are forks, which share its pages.
"""

import jax
import jax.numpy as jnp
import numpy as np
from toy_model import VOCAB, rng, uncached
from toy_paged import forward, spec

import jaxattn as ja

SAMPLES, STEPS, END = 4, 24, 0


@jax.jit(donate_argnums=0)
def sample(cache, meta, tokens, key):
    """Samples STEPS tokens for each row, or up to END, with no host in the loop."""

    def step(state, key):
        cache, meta, tokens = state
        cache, logits = forward(cache, meta, tokens)
        tokens = jax.random.categorical(key, logits)
        log_probs = jax.nn.log_softmax(logits)[jnp.arange(len(tokens)), tokens]
        return (cache, ja.advance(meta, tokens != END), tokens), (tokens, log_probs)

    (cache, meta, _), drawn = jax.lax.scan(
        step, (cache, meta, tokens), jax.random.split(key, STEPS)
    )
    return cache, meta, drawn


cache, manager = ja.KVCache.create(spec), ja.CacheManager(spec)
prompts = [rng.integers(1, VOCAB, size=n).tolist() for n in (37, 18)]

# Prefill all but each prompt's last token. The loop starts with that one.
todo = {}
for p, prompt in enumerate(prompts):
    reused = manager.add((p, 0), prompt)
    todo[p, 0] = prompt[reused:-1]
cache, meta = manager.prepare(cache, {seq: len(tokens) for seq, tokens in todo.items()})
packed = meta.pad(np.concatenate(list(todo.values())))
cache, _ = jax.jit(forward, donate_argnums=0)(cache, meta, packed)

seqs = [(p, s) for p in range(len(prompts)) for s in range(SAMPLES)]
for p, s in seqs:
    if s > 0:
        manager.fork((p, 0), (p, s))

cache, meta = manager.reserve(cache, seqs, steps=STEPS)
last = meta.pad([prompts[p][-1] for p, _ in seqs])
cache, meta, drawn = sample(cache, meta, last, jax.random.key(0))
lengths = manager.commit(meta)  # the steps that each row ran
tokens, log_probs = jax.device_get(drawn)  # [STEPS, rows]
print("lengths:", lengths)

for row, ((p, s), n) in enumerate(zip(seqs, lengths, strict=True)):
    manager.release((p, s))
    prompt, new = prompts[p], tokens[:n, row]
    assert END not in new[:-1] and (n == STEPS or new[-1] == END)
    whole = np.pad([*prompt, *new], (0, spec.max_seq_len - len(prompt) - n))
    forced = np.asarray(jax.nn.log_softmax(uncached(whole[None])))[0, len(prompt) - 1 :]
    np.testing.assert_allclose(log_probs[:n, row], forced[np.arange(n), new], atol=1e-5)
print("every log-probability matches a teacher-forced pass")
