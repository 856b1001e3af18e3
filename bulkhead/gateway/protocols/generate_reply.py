"""The results of SGLang's `/generate`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import attrs
import msgspec
from msgspec.json import encode

from bulkhead.gateway.bodies import Fields
from bulkhead.gateway.errors import HttpError
from bulkhead.gateway.orders import Request
from bulkhead.gateway.protocols.scores import JsonList, entries, scoring_for, token_text
from bulkhead.gateway.protocols.usage import timings
from bulkhead.gateway.replies import DONE, event
from bulkhead.messages.base import unpack
from bulkhead.messages.requests import Output, Scores

_RESULT = b'{"text":"%b","output_ids":[%b],"meta_info":{"completion_tokens":%d,%b}%b}'
_EVENT = b"data: %b\n\n" % _RESULT


@attrs.define
class _Scorecard:
    """A choice's log probabilities, by their keys in `meta_info`."""

    _request: Request
    _spelled: bool
    prompt: defaultdict[str, JsonList] = attrs.field(factory=lambda: defaultdict(JsonList))
    output: defaultdict[str, JsonList] = attrs.field(factory=lambda: defaultdict(JsonList))

    def add(self, output: Output) -> None:
        if not output.position:
            self._add_unscored_start()
            self._extend(self.prompt, "input", self._columns(output.prompt_scores))
        self._extend(self.output, "output", self._columns(output.scores))

    def _add_unscored_start(self) -> None:
        request = self._request
        after = scoring_for(request).prompt_from
        if after is not None and after <= request.prompt_tokens:
            text = token_text(request.pieces[after - 1]) if self._spelled else None
            start = (None, unpack(request.tokens)[after - 1], text)
            columns = {kind: [start if kind == "token" else None] for kind in self._columns(None)}
            self._extend(self.prompt, "input", columns)

    def _columns(self, scores: Scores | None) -> dict[str, Sequence[object]]:
        scoring, spelled = scoring_for(self._request), self._spelled
        flat = [
            (logprob, token, token_text(piece) if spelled else None)
            for logprob, token, piece in entries(scores)
        ]
        top, width = scoring.top, scoring.width
        starts = range(0, len(flat), width)
        columns: dict[str, Sequence[object]] = {"token": flat[::width]}
        if top:
            columns["top"] = [flat[start + 1 : start + 1 + top] for start in starts]
        if scoring.token_ids:
            columns["token_ids"] = [flat[start + 1 + top : start + width] for start in starts]
        return columns

    @staticmethod
    def _extend(
        lists: Mapping[str, JsonList], side: str, columns: Mapping[str, Sequence[object]]
    ) -> None:
        for kind, items in columns.items():
            lists[f"{side}_{kind}_logprobs"].extend(items)


@attrs.define
class _Transcript:
    """A choice's output so far. Each cumulative event repeats it, so it is kept as JSON."""

    index: bytes
    scores: _Scorecard | None
    text: bytearray = attrs.field(factory=bytearray)
    ids: bytearray = attrs.field(factory=bytearray)
    meta: bytes = b""
    """Most of `meta_info`, as last sent. Empty before the first event."""


@attrs.define
class GenerateFormat:
    _many: bool
    """The reply is a list, and each event has an `index`."""
    _incremental: bool
    _spelled: bool
    _requests: Sequence[Request] = ()
    _transcripts: list[_Transcript] = attrs.field(factory=list)

    def begin(self, requests: list[Request]) -> None:
        self._requests = requests
        for request in requests:
            index = b',"index":%d' % request.index if self._many else b""
            scores = _Scorecard(request, self._spelled) if request.sampling.scoring else None
            self._transcripts.append(_Transcript(index, scores))

    def keep(self, request: Request, output: Output) -> None:
        so_far = self._transcripts[request.index]
        so_far.text += encode(output.text)[1:-1]
        for token in output.tokens:
            so_far.ids += b",%d" % token if so_far.ids else b"%d" % token
        if so_far.scores is not None:
            so_far.scores.add(output)

    def whole(self) -> object:
        results = []
        for request, so_far in zip(self._requests, self._transcripts, strict=True):
            meta = _meta(request, so_far.scores, with_prompt=True)
            result = _RESULT % (so_far.text, so_far.ids, len(request.output), meta, b"")
            results.append(msgspec.Raw(result))
        return results if self._many else results[0]

    def event(self, request: Request, output: Output, congested: bool) -> bytes:
        self.keep(request, output)
        so_far, last = self._transcripts[request.index], output.finish is not None
        if congested and not last:
            return b""
        if last or so_far.scores or not so_far.meta or output.service:
            # A prompt's scores can be megabytes, too many to repeat with every token.
            with_prompt = not so_far.meta or (last and not self._incremental)
            so_far.meta = _meta(request, so_far.scores, with_prompt=with_prompt)
        data = _EVENT % (so_far.text, so_far.ids, len(request.output), so_far.meta, so_far.index)
        if self._incremental:
            so_far.text.clear()
            so_far.ids.clear()
            if so_far.scores is not None:
                so_far.scores.output.clear()
        return data

    def end(self) -> bytes:
        return DONE

    def fail(self, error: HttpError) -> bytes:
        return event(error.body) + DONE


def _meta(request: Request, scores: _Scorecard | None, *, with_prompt: bool) -> bytes:
    """The members of `meta_info`, without `completion_tokens` or braces."""
    meta: Fields = {
        "id": request.prompt.name,
        "finish_reason": _finish_reason(request),
        "prompt_tokens": request.prompt_tokens,
        "cached_tokens": request.cached_tokens,
        "cached_tokens_details": {"device": request.cached_tokens, "host": 0, "storage": 0},
        "reasoning_tokens": request.reasoning_tokens,
        "num_retractions": request.preemptions,
        "weight_version": "default",
    }
    if request.finish is not None:
        meta |= timings([request])
    if scores is not None:
        lists = {**scores.prompt, **scores.output} if with_prompt else scores.output
        meta |= {key: items.raw() for key, items in lists.items()}
    return encode(meta)[1:-1]


def _finish_reason(request: Request) -> Fields | None:
    if (finish := request.finish) is None:
        return None
    if finish.reason == "abort":
        return {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
    if finish.reason == "length":
        return {"type": "length", "length": len(request.output)}
    return {"type": "stop", "matched": finish.matched}
