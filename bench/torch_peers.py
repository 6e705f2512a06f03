"""FlashAttention and FlashInfer, which take torch tensors. They are timed as a CUDA graph."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bench import measure
from bench.case import Row, turn
from bench.peers import optional
from jaxattn.testing import timing
from jaxattn.testing.timing import Workload

_Attend = Callable[[Any, Any, Any], Any]  # Of q, and pages `[pages, page_size, kv_heads, dim]`.


def flash_attention_2(workload: Workload) -> list[Row]:
    attend = optional("flash_attn").flash_attn_with_kvcache
    workload = dataclasses.replace(workload, page_size=256)  # The smallest that it takes.
    return _flash_attention("FlashAttention-2, pages of 256", workload, attend, "block_table")


def flash_attention_3(workload: Workload) -> list[Row]:
    attend = optional("flash_attn_interface").flash_attn_with_kvcache
    name = f"FlashAttention-3, pages of {workload.page_size}"
    return _flash_attention(name, workload, attend, "page_table")


def flashinfer(workload: Workload) -> list[Row]:
    library, torch = optional("flashinfer"), optional("torch")
    size, lens = workload.page_size, np.array(workload.kv_lens)
    counts = -(-lens // size)

    def ints(values: Any) -> Any:
        return torch.tensor(np.asarray(values), dtype=torch.int32, device="cuda")

    def prepare(table: Any, kv_lens: Any) -> _Attend:
        ids = torch.cat([row[:count] for row, count in zip(table, counts, strict=True)])
        pages = ints(np.append(0, counts.cumsum())), ids, ints((lens - 1) % size + 1)
        shape = workload.heads, workload.kv_heads, workload.head_dim, size
        dtypes = dict.fromkeys(["q_data_type", "kv_data_type"], getattr(torch, workload.dtype))
        scratch = torch.zeros(256 * 2**20, dtype=torch.uint8, device="cuda")
        if workload.phase == "decode":
            plan = library.BatchDecodeWithPagedKVCacheWrapper(scratch, "NHD", use_tensor_cores=True)
            plan.plan(*pages, *shape, **dtypes)
        else:
            plan = library.BatchPrefillWithPagedKVCacheWrapper(scratch, "NHD")
            q_starts = ints(np.arange(len(lens) + 1) * workload.q_len)
            plan.plan(q_starts, *pages, *shape, causal=True, **dtypes)
        return lambda q, k, v: plan.run(q, (k, v))

    return _time(f"FlashInfer, pages of {size}, planned", workload, prepare)


def _flash_attention(name: str, workload: Workload, attend: Any, table_name: str) -> list[Row]:
    def prepare(table: Any, kv_lens: Any) -> _Attend:
        options = {table_name: table, "cache_seqlens": kv_lens, "causal": True}
        shape = len(table), workload.q_len, workload.heads, workload.head_dim
        return lambda q, k, v: attend(q.view(shape), k, v, **options)

    return _time(name, workload, prepare)


def _time(name: str, workload: Workload, prepare: Callable[[Any, Any], _Attend]) -> list[Row]:
    torch, given = optional("torch"), measure.fresh_inputs(workload)
    calls = timing.calls_per_launch(workload)
    arrays = given.q, given.k_pages.swapaxes(1, 2), given.v_pages.swapaxes(1, 2)
    sets, indices = jax.tree.map(
        lambda x: torch.from_dlpack(x.block_until_ready()),
        (timing.argument_sets(arrays, calls), (given.page_table, given.kv_lens)),
    )
    attend, graph = prepare(*indices), torch.cuda.CUDAGraph()
    with turn(seconds=60):  # The first call may compile.
        attend(*sets[0])
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            outs = [attend(*own) for own in sets]
        graph.replay()
        torch.cuda.synchronize()
    error = workload.verify(outs[-1].float().cpu().numpy(), given)

    def launch() -> Any:
        graph.replay()
        return torch.cuda.current_stream().record_event()

    with turn(quiet=True):
        took = timing.time_launches(
            launch, lambda event: event.synchronize(), calls=calls, seconds=measure.SECONDS
        )
    return [measure.timed_row(name, workload, took, error)]
