"""Decoding one long sequence whose pages are spread over all devices.

Page `i` lives on device `i % devices`, so the devices fill evenly. Each attends to its own keys,
and the results are merged by their log-sum-exp. Only the results travel, never the cache.

To try it on a CPU: JAX_NUM_CPU_DEVICES=4 python examples/long_sequence.py
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn as ja

HEADS, KV_HEADS, DIM, PAGE = 4, 2, 64, 16
PROMPT, STEPS = 1000, 30

devices = jax.device_count()
mesh = jax.make_mesh((devices,), ("seq",))
split, whole = jax.P("seq"), jax.P()
pages_each = -(-(PROMPT + STEPS) // (PAGE * devices))
table = np.arange(pages_each)[None]  # each device's own table, for its own pool


def held(length):
    """How many of the first `length` tokens this device holds, as int32 [1]."""
    rounds, rest = jnp.divmod(length, PAGE * devices)
    return (rounds * PAGE + jnp.clip(rest - jax.lax.axis_index("seq") * PAGE, 0, PAGE))[None]


@jax.jit(donate_argnums=0)
@jax.shard_map(
    mesh=mesh,
    in_specs=(split, whole, whole, whole, whole),
    out_specs=(split, whole),
    check_vma=False,  # JAX cannot tell that the merged result is the same everywhere
)
def decode(pages, position, q, k, v):
    lens = held(position + 1)
    new = lens - held(position)  # 1 on the device that stores this token; elsewhere it is padding
    pages = ja.append_pages(k, v, *pages, table, lens, jnp.pad(new, (1, 0)))

    # The newest token sees every key. A device with none gives an LSE of -inf, and so no weight.
    out, lse = ja.paged_attention(
        q, *pages, table, lens, np.array([0, 1]), mask=ja.Full(), max_q_len=1, return_lse=True
    )
    outs, lses = jax.lax.all_gather((out, lse), "seq")
    return pages, ja.merge_attention(*zip(outs, lses, strict=True))[0]


def spread(x):
    """The prompt's keys or values, as the devices' pools one after another."""
    x = np.pad(x, [(0, pages_each * devices * PAGE - len(x)), (0, 0), (0, 0)])
    x = x.reshape(pages_each, devices, PAGE, KV_HEADS, DIM).transpose(1, 0, 3, 2, 4)
    return jax.device_put(x.reshape(-1, KV_HEADS, PAGE, DIM), jax.NamedSharding(mesh, split))


rng = np.random.default_rng(0)
q = rng.standard_normal((PROMPT + STEPS, HEADS, DIM), np.float32)
k, v = rng.standard_normal((2, PROMPT + STEPS, KV_HEADS, DIM), np.float32)

pages, outs = (spread(k[:PROMPT]), spread(v[:PROMPT])), []
for p in range(PROMPT, PROMPT + STEPS):
    pages, out = decode(pages, p, q[p, None], k[p, None], v[p, None])
    outs.append(np.asarray(out))

with jax.default_matmul_precision("highest"):
    dense = jax.jit(jax.nn.dot_product_attention, static_argnames="is_causal")
    expected = np.asarray(dense(q, k, v, is_causal=True))[PROMPT:]
error = np.abs(np.concatenate(outs) - expected).max()
print(f"{PROMPT + STEPS} tokens on {devices} device(s); largest error {error:.0e}")
assert error < 1e-5
