"""A size that could never fit is refused before anything is allocated or converted."""

import subprocess
import sys

import pytest

# Under a cap, a late check gives MemoryError where it might otherwise take the machine down.
PROGRAM = """
import hashlib, resource
import jax, numpy as np
from flax import nnx
import jaxattn as ja
from jaxattn import engine, models
from tests.engine import toy

N = 2**40
def spec(layer=ja.LayerSpec(1, 8), **sizes):
    return ja.CacheSpec([layer], **{"max_seq_len": 64} | sizes)
sizes = dict(vocab_size=8, features=8, mlp_features=8, max_positions=8, heads=1, kv_heads=1)
config = models.DecoderConfig(**sizes, layers=1, head_dim=8)
model = nnx.eval_shape(lambda: models.Decoder(config, rngs=nnx.Rngs(0)))
served, manager, cache = toy.serve(toy.spec()), ja.CacheManager(spec()), ja.KVCache.create(spec())
manager.add("a", [1])
cache, meta = manager.prepare(cache, {"a": 1})
layers = [ja.LayerSpec(1, 8), ja.LayerSpec(1, 8, cross=True)]
crossed = ja.CacheManager(ja.CacheSpec(layers, max_seq_len=8, max_encoder_len=8))
steep = spec(max_step_tokens=N)
HUGE = b'{"tokens": {"dtype": "U8", "shape": [%d], "data_offsets": [0, %d]}}' % (N, N)
sealed = lambda body: body + hashlib.sha256(body).digest()
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (cap := used + 2**30, cap))
assert 0 < ja.free_bytes(jax.devices("cpu")[0]) < 2**31

for line in CALLS:
    try:
        eval(line)
        print("accepted:", line)
    except ValueError:
        pass
    except BaseException as error:
        print(repr(error)[:100], line)
"""
CALLS = [
    "ja.CacheManager(spec(), host_bytes=N)",
    "ja.CacheManager(spec(), host_bytes=cap + 2**30)",
    "ja.CacheManager(spec(max_tokens=2**34))",
    "ja.CacheManager(spec(max_seqs=2**29, max_seq_len=1, max_tokens=16))",
    "ja.KVCache.create(spec(max_bytes=cap + 2**30))",
    "ja.KVCache.create(spec(max_seqs=2**20, max_seq_len=2**15 - 16, max_tokens=16, page_size=N))",
    "ja.KVCache.create(spec(ja.LayerSpec(N, 8)))",
    "ja.CacheManager(steep).prepare(ja.KVCache.create(steep), {}, pad_to=N)",
    "manager.add('b', range(N))",
    "manager.add('b', np.broadcast_to(1, 2**30))",
    "manager.export_pages(cache, range(N))",
    "ja.ExportedPages.from_bytes(sealed(N.to_bytes(8, 'little') + b'{}'))",
    "ja.ExportedPages.from_bytes(sealed(len(HUGE).to_bytes(8, 'little') + HUGE))",
    "manager.extend('a', range(N))",
    "manager.extend('a', range(2**30))",
    "manager.reserve(cache, range(N), 1)",
    "manager.reserve(cache, ['a'], N)",
    "crossed.add('b', [1], encoder_tokens=range(N))",
    "meta.pad(range(N))",
    "served.add(range(N))",
    "served.add([1], engine.Sampling(n=2**30))",
    "engine.Sampling(stop_tokens=range(2**30))",
    "engine.Engine(engine.Model(toy.apply, {}, 8), spec(), host_bytes=N)",
    "engine.size_cache(config, [range(N)], engine.Sampling())",
    "models.Adapters(model, slots=2**30, max_rank=8)",
    "models.Adapters(model, slots=1, max_rank=N)",
    "ja.sparse.SkipSoftmaxConfig(threshold_scale_factor=1, dense_layers=range(2**30))",
]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_every_huge_size_is_a_value_error():
    program = f"CALLS = {[*CALLS, 'bytearray(N)']}\n{PROGRAM}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "MemoryError() bytearray(N)\n", done.stderr
