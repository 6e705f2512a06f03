"""A backend of one's own, checked by the conformance suite.

For each query it gathers the sequence's pages and takes a plain softmax, which is simple and slow.
"""

import jax
import jax.numpy as jnp

import jaxattn as ja
from jaxattn.testing import conformance


class Gather(ja.backends.Backend):
    features = frozenset({"chunk", "sight", "soft_cap"})  # a call that uses another is refused

    def supports(self, problem):
        return None if problem.head_dim <= 256 else "it takes head sizes up to 256"

    def plan(self, problem, batch):
        """Each row's sequence, and its range of keys. All layers of a step can share these."""
        sight = problem.sight(batch)
        return batch.locate(problem.tokens)[0], sight.start, sight.stop

    def run(self, problem, plan, batch, q, pages, scoring):
        columns = jnp.arange(pages.table.shape[1])
        slots = jnp.arange(len(columns) * problem.page_size)

        def one_row(row):
            q, seq, first, end = row
            seen = (first <= slots) & (slots < end)

            def gather(plane):  # Unseen slots may hold NaN, and their page ids may be anything.
                x = plane.at[pages.ids(seq, columns)].get(mode="clip").astype(jnp.float32)
                x = x.swapaxes(0, 1).reshape(problem.kv_heads, len(slots), -1)
                return jnp.where(seen[None, :, None], x, 0)

            q = q.astype(jnp.float32).reshape(problem.kv_heads, problem.group, -1)
            logits = scoring.scale * jnp.matmul(q, gather(pages.k).mT, precision="highest")
            if problem.soft_cap is not None:
                logits = problem.soft_cap * jnp.tanh(logits / problem.soft_cap)
            lse = jax.nn.logsumexp(logits, axis=-1, where=seen[None, None])  # -inf if none is seen
            weights = jax.nn.softmax(logits, where=seen[None, None])  # and then these are 0
            out = jnp.matmul(weights, gather(pages.v), precision="highest")
            return out.reshape(problem.heads, -1).astype(problem.dtype), lse.ravel()

        return jax.lax.map(one_row, (q, *plan))


def refusals(cases):
    """Checks each case against float64. Returns why the backend refused those that it did."""
    reasons = {}
    ja.backends.register("gather", Gather())  # now any call can say backend="gather"
    try:
        for case in cases:
            try:
                conformance.check(case, backend="gather")
            except ja.Unsupported as error:
                reasons[case.name] = str(error)
    finally:
        ja.backends.unregister("gather")
    return reasons


if __name__ == "__main__":
    names = {"mixed", "window-5", "soft-cap-50", "head-512", "both+fp8"}  # or all of them
    refused = refusals(case for case in conformance.CASES if case.name in names)
    print("passed:", sorted(names - refused.keys()))
    print(*refused.values(), sep="\n")
    assert refused.keys() == {"head-512", "both+fp8"}
