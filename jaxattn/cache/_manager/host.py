"""How much of the host's memory a manager takes."""

from jaxattn._support.memory import check_fits
from jaxattn.cache._manager.blocks import BlockPool
from jaxattn.cache._pools import total_bytes
from jaxattn.cache._spec import CacheSpec

_BYTES_PER_ROW = 128  # Besides its entries in the tables.


def host_pages_for(spec: CacheSpec, host_bytes: int, *, above_disk: bool) -> list[int]:
    """Each pool's pages in the host tier, having checked that it and the records of pages fit."""
    paged_bytes = total_bytes(spec.pools)
    host_pages = [pool.pages * host_bytes // paged_bytes for pool in spec.pools]
    if host_bytes and not min(host_pages):
        least = -(-paged_bytes // min(pool.pages for pool in spec.pools))
        raise ValueError(f"host_bytes={host_bytes} is too few for a page. Pass {least} or more.")
    records = BlockPool.BYTES_PER_BLOCK * sum(pool.pages for pool in spec.pools) * (1 + above_disk)
    records += spec.max_seqs * (_BYTES_PER_ROW + 4 * sum(map(spec.table_width, spec.pools)))
    check_fits("The manager's tables", records, "Lower max_tokens, max_seqs or max_seq_len.")
    tier = host_bytes + BlockPool.BYTES_PER_BLOCK * sum(host_pages)
    check_fits(f"host_bytes={host_bytes}", records + tier, "Pass fewer.")
    return host_pages
