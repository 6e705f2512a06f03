"""Runs whole sequences through a model or a layer, a few tokens at a step."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn as ja

LENGTHS = (37, 9)
# Prefill; a later chunk beside a decoding sequence; then decode alone. They take two shapes.
STEPS = ({0: 14, 1: 6}, {1: 1, 0: 21}, {0: 1, 1: 1}, {1: 1, 0: 1})


def spec_for(layers, **options):
    sizes = {"page_size": 4, "max_seq_len": 48, "max_seqs": 4, "dtype": jnp.float32}
    return ja.CacheSpec(layers=layers, **sizes | options)


def through_manager(step, spec, sequences, steps=STEPS):
    """Each sequence's outputs. `step(inputs, cache, meta)` takes one step's rows of `sequences`."""
    cache, manager = ja.KVCache.create(spec), ja.CacheManager(spec)
    outputs = [[] for _ in sequences]
    for index, sequence in enumerate(sequences):
        manager.add(index, [index] * len(sequence), max_reuse=0)
    for counts in steps:
        cache, meta = manager.prepare(cache, counts)
        rows = np.concatenate([sequences[i][len(outputs[i]) :][:n] for i, n in counts.items()])
        padding = np.zeros((meta.padded_tokens - len(rows), *rows.shape[1:]), rows.dtype)
        out, cache = step(np.concatenate([rows, padding]), cache, meta)
        for index, row in zip(
            np.repeat([*counts], [*counts.values()]), np.asarray(out), strict=False
        ):
            outputs[index].append(row)
    return np.concatenate(outputs)


def through_fixed_batch(step, spec, sequences, widths=(36, 1)):
    """The same for a left-padded batch inside one `jit`, with steps of these widths."""
    total = sum(widths)
    valid = np.stack([np.arange(total) >= total - len(sequence) for sequence in sequences])
    inputs = np.zeros(valid.shape + sequences[0].shape[1:], sequences[0].dtype)
    inputs[valid] = np.concatenate(sequences)

    @jax.jit
    def run(inputs, valid):
        cache, outputs, start = ja.KVCache.create(spec, batch=len(sequences)), [], 0
        for width in widths:
            span = slice(start, start + width)
            meta = ja.metadata(cache, valid[:, :start].sum(1, dtype=jnp.int32), valid[:, span])
            out, cache = step(inputs[:, span], cache, meta)
            outputs.append(out)
            start += width
        return jnp.concatenate(outputs, axis=1)

    return np.asarray(run(inputs, valid))[valid]
