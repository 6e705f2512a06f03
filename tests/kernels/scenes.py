"""Checks of what conformance cases do not reach, for the interpreter and for the PTX runner.

`device` makes the context in which kernels run.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn as ja
from jaxattn.sparse import _bounds
from jaxattn.sparse._skip_softmax import SkipSoftmaxParams
from jaxattn.testing import conformance
from pallas_kernels import assume_arch, current_target
from tests.sparse.rocket_rules import rocket
from tests.sparse.served import Served, softmax, text
from tests.support import as_nvfp4


def check_append(device):
    """Rows of 16, 8 and 4 bytes to a thread, and more than a block's threads can move at once."""
    from pallas_kernels import attention

    rng, table = np.random.default_rng(0), np.int32([[9, 9], [3, 0], [-2, 4], [1, 2**31 - 1]])
    rows, offset = np.int32([1, 2, 3]), np.int32(1)
    places = [(0, i) for i in range(-1, 34)] + [(1, 3), (1, 16), (2, 15), (2, 16), (2, -1)]
    kinds = (9, 128, "bfloat16"), (9, 24, "int8"), (9, 1, "float32")
    new = [rng.integers(1, 99, (len(places), *kind[:2])).astype(kind[2]) for kind in kinds]
    planes = tuple(np.zeros((5, heads, 16, dim), dtype) for heads, dim, dtype in kinds)
    with device() as recording:
        append = jax.jit(lambda *arrays: attention.append(current_target(), *arrays))
        got = append(attention.Paged(planes, table, rows, offset), new, np.int32(places))
    for plane, own, result in zip(planes, new, got, strict=True):
        wanted = np.zeros_like(plane)
        wanted[4], wanted[1] = own[1:17].swapaxes(0, 1), own[17:33].swapaxes(0, 1)
        wanted[2, :, 15] = own[-3]
        np.testing.assert_array_equal(result, wanted)
    return recording


def check_choice(device, stored, best, lengths=(0, 1, 70, 4500)):
    """The longest has three spans. Head 1 has only three kinds of summary, so most are tied."""
    from pallas_kernels import attention

    rng, width, seqs = np.random.default_rng(0), 300, len(lengths)
    values = rng.standard_normal((seqs * width, 2, 8, 32), np.float32)
    values[:, 1] = values[0, 1, rng.integers(0, 3, (seqs * width, 8))]
    bits = np.array(_bounds.encode(values[..., :16], values[..., 16:], stored))
    values = np.asarray(_bounds.decode(bits), float)
    table = rng.permutation(seqs * width).astype(np.int32).reshape(seqs, width)
    probes, rows = rng.standard_normal((seqs, 2, 3, 32), np.float32), np.arange(seqs)[::-1]
    wanted = {}
    for seq, head in np.ndindex(seqs, 2):
        count, own = -(-lengths[seq] // 2), table[rows[seq]]
        past = np.arange(count, 8 * width)
        bits[own[past // 8], head, past % 8] = np.iinfo(stored).max  # NaN
        if count:
            logits = (probes[seq, head, :, None] * values[own, head].reshape(-1, 32)[:count]).sum(2)
            top = np.argsort(-softmax(logits).sum(axis=0), kind="stable")[:best]
            columns = sorted({*(top // 8).tolist(), (lengths[seq] - 1) // 16})
            wanted[seq, head] = [lengths[seq] - 16 * (columns[-1] + 1 - len(columns)), *columns]

    def choose(*arrays):
        return attention.choose_pages(current_target(), *arrays, page_size=16, best=best)

    with device():
        summaries = attention.Paged((bits,), table + 2, np.int32(rows), np.int32(-2))
        chosen = np.asarray(jax.jit(choose)(summaries, probes, np.int32(lengths)))
    for place in np.ndindex(seqs, 2):
        listed = wanted.get(place, [-1])
        assert chosen[place][: len(listed)].tolist() == listed, place


def check_skipped_latent(device):
    """Only the first and the last 64 keys have weight. The others' values would show if added."""
    rng = np.random.default_rng(0)
    keys, q = rng.standard_normal((256, 576)).astype(jnp.bfloat16), np.zeros((1, 16, 576))
    keys[64:192, :512], keys[:, -1], keys[64:192, -1], q[..., -1] = 1000, 8, 0, 1
    pages, table = keys.reshape(16, 1, 16, 576), np.arange(16)[None]
    options = {"v_dim": 512, "scale": 1.0, "max_q_len": 1, "sparse": SkipSoftmaxParams(None, 2.0)}
    with device(), assume_arch("sm_90a", sms=1):
        arrays = q.astype(jnp.bfloat16), pages, None, table, [256], [0, 1]
        out = np.asarray(ja.paged_attention(*arrays, **options, backend="mosaic"), float)
    wanted = np.delete(keys, slice(64, 192), axis=0)[:, :512].astype(float).mean(axis=0)
    np.testing.assert_allclose(out, np.broadcast_to(wanted, out.shape), atol=5e-3)


def check_rising_peak(device, tokens):
    """Every 128 keys, head `h`'s logits rise by `h` in base 2: by less than a slack, or by more."""
    rng, keys, heads = np.random.default_rng(0), 700, 12
    k, v = rng.standard_normal((2, keys + 4, 64)).astype(np.float16)
    q = (0.1 * rng.standard_normal((tokens, heads, 64))).astype(np.float16)
    k[:, 0], q[..., 0] = np.arange(keys + 4) // 128, np.arange(heads)
    pages = (x.reshape(-1, 1, 16, 64) for x in (k, v))
    arrays = np.arange(44)[None], np.array([keys]), np.array([0, tokens])
    given, options = conformance.Inputs(q, *pages, *arrays), {"scale": float(np.log(2))}
    with device(), assume_arch("sm_100a", sms=1):
        result = ja.paged_attention(*given, **options, return_lse=True, backend="mosaic")
    conformance.compare(result, given, mask=ja.Causal(), **options)


def check_rocket(device, kv_dtype=None, **options):
    """Prompts are read with XLA. Then come a decode step, and one with a prompt's last token."""

    def stored(x):
        if kv_dtype == "float4_e2m1fn":
            return as_nvfp4(x)
        step = abs(x).max(axis=2, keepdims=True) * np.float32(1 / 127)
        return np.round(x / step) * step if kv_dtype else x

    def expected(served, name, _, position):
        q, k, v = served.qkv(name)
        return rocket(spec, q, stored(k), stored(v), served.prompts[name], position)

    sparse = ja.sparse.RocketConfig(prompt_budget=400, topr=32, topk=10)
    sizes = {"max_seq_len": 512, "max_seqs": 4, "max_step_tokens": 512, "kv_dtype": kv_dtype}
    layers = [ja.LayerSpec(2, 128 if kv_dtype else 64)]
    spec = ja.CacheSpec(layers, dtype=jnp.bfloat16, sparse=sparse, **sizes)
    served = Served(spec, expected)
    served.atol *= 2 if kv_dtype else 1
    for seed, (name, prompt) in enumerate({"a": 450, "b": 37, "c": 300, "d": 20}.items()):
        served.add(name, text(seed, 460), prompt)
    served.step(a=450, b=37), served.step(c=299)
    served.backend, served.device, served.options, served.one_shape = "mosaic", device, options, 0
    served.step(b=1, a=1)
    served.step(d=20, c=1, a=1)
    return {launch.name for launch in served.recording.launches}
