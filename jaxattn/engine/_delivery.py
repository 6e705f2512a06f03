"""Gives a step's results to its requests."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from jaxattn.engine._ledger import Ledger
from jaxattn.engine._options import Options
from jaxattn.engine._requests import Token
from jaxattn.engine._runner import Launched
from jaxattn.engine._sampler import read
from jaxattn.engine._step import Sequence, Span

_token = functools.partial(tuple.__new__, Token)  # `Token(...)` would run Python code.


class Delivery:
    """Making one waits for the step."""

    def __init__(self, ledger: Ledger, options: Options, launched: Launched) -> None:
        self._ledger, self._options, self._launched = ledger, options, launched
        self._ids, self._logprobs = read(launched.results)
        self._likeliest = None if launched.likeliest is None else read(launched.likeliest)

    def tokens(self) -> list[Token]:
        """The usual token takes no call: this is much of a step's time."""
        ledger, ids, logprobs, tokens = self._ledger, self._ids, self._logprobs, []
        tell_every, requests = ledger.scheduler.tell_every, ledger.requests
        for row, seq in self._rows() if self._launched.step.spans else self._launched.chosen:
            request, token, logprob = seq.request, ids[row], logprobs[row]
            if seq not in requests.get(request, ()):  # It ended while this step ran.
                continue
            if logprob != logprob:  # NaN
                ledger.fail(seq)
                continue
            if seq.unproven or seq.retrying or request.first_token_seconds is None:
                ledger.note_first(seq)
            sample, sampling = request.samples[seq.number], request.sampling
            sample.logprobs.append(logprob)
            sample.tokens.append(token)
            stop = token in (sampling.stop_tokens or ())
            stop = stop or (bool(sampling.stop_strings) and ledger.has_stop(seq))
            if last := stop or seq.known + 1 == seq.limit:
                request._lengths[seq.number] = len(sample.tokens)
            request._order.append(seq.number)  # Last, for a thread that is streaming.
            ledger.new_tokens += 1
            seq.known += 1
            if last:
                ledger.finish(seq, "stop" if stop else "length")
            elif not seq.known % tell_every:
                ledger.scheduler.tell(seq)
            tokens.append(_token((request, seq.number, token, logprob, last)))
        ledger.drop_bad_pages()
        return tokens

    def _rows(self) -> Iterator[tuple[int, Sequence]]:
        """The rows whose tokens count. Each is delivered before the next is looked at."""
        for span in self._launched.step.spans:
            if span.seq.request._scores is None:
                yield from self._accepted(span)
            elif self._ledger.is_live(span.seq):
                self._score(span)

    def _accepted(self, span: Span) -> Iterator[tuple[int, Sequence]]:
        """A row counts if the draft before it is what the model chose."""
        ledger, seq = self._ledger, span.seq
        draft = self._launched.step.tokens[span.place + 1 : span.place + span.size]
        ledger.totals["drafted"] += len(draft)
        for row, guess in enumerate([*draft, None], span.row):
            if not ledger.is_live(seq):
                return
            if math.isnan(self._logprobs[row]):
                return ledger.fail(seq)
            try:
                self._apply_options(span, row)
            except Exception as error:
                return ledger.abort(seq.request, error)
            ledger.totals["accepted"] += (right := self._ids[row] == guess)
            if guess is not None and not right:  # First: its pages would pass for this token's.
                ledger.scheduler.reject(span)
            yield row, seq
            if not right:
                return

    def _apply_options(self, span: Span, row: int) -> None:
        request = span.seq.request
        if request.sampling.logit_processors:
            assert self._launched.logits is not None
            self._ids[row], self._logprobs[row] = self._options.process(
                span.seq, self._launched.logits, row, self._ids[row], self._logprobs[row]
            )
        if self._likeliest and (count := request.sampling.top_logprobs):
            pairs = zip(*(each[row][:count] for each in self._likeliest), strict=True)
            request.samples[span.seq.number].top_logprobs.append(dict(pairs))

    def _score(self, span: Span) -> None:
        seq, values = span.seq, self._logprobs[span.row : span.row + span.size]
        if np.isnan(values).any():
            return self._ledger.fail(seq)
        self._ledger.note_first(seq)
        assert seq.request._scores is not None
        if seq.request._scores.fill(span.position, values):
            self._ledger.finish(seq, "length")
