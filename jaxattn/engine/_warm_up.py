"""The steps that `Engine.warm_up` compiles."""

from typing import NamedTuple

import jaxattn as ja
from jaxattn._support import undo
from jaxattn.engine._runner import Runner
from jaxattn.engine._scheduler import Scheduler
from jaxattn.engine._step import Step


class Shape(NamedTuple):
    tokens: int
    kind: str
    width: int = 0


def shapes_of(scheduler: Scheduler, *, score: bool) -> list[Shape]:
    spec, widths = scheduler.spec, scheduler.widths
    most = min(n for n in spec.buckets if n >= min(spec.max_seqs, spec.max_step_tokens))
    shapes = [Shape(n, "decode") for n in spec.buckets if n <= most]
    shapes += [Shape(n, "prefill") for n in scheduler.prefill_buckets if n > 1]
    shapes += [Shape(n, "encoder") for n in spec.encoder_buckets if spec.max_encoder_len]
    for width in [widths.chosen] * scheduler.drafting + [widths.scored] * score:
        shapes += [Shape(n, "prefill", min(n, width)) for n in scheduler.prefill_buckets]
    return [*dict.fromkeys(shapes)]


@undo.atomic
def empty_step(manager: ja.CacheManager, runner: Runner, shape: Shape) -> Step:
    """A step of padding, which writes to no page that is on offer."""
    cache, (tokens, kind, width) = runner.live_cache(), shape
    undo.keep_attributes(runner)
    if kind == "encoder":
        manager.add(kind, [], encoder_tokens=[0])
        runner.cache, meta = manager.prepare_encoder(cache, [kind], pad_to=tokens)
        manager.release(kind)
    else:
        runner.cache, meta = manager.prepare(cache, {}, pad_to=tokens, prefill=kind == "prefill")
    return Step(meta, {}, [], width=width)
