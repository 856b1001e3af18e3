"""What a step of decodes costs, in lines of Python run, which no other process can disturb."""

import sys

from bulkhead.messages.base import pack
from bulkhead.messages.steps import Step, StepFinished
from tests.scheduler.rig import DRAWN, Rig, request

STEPS = 16


def lines_per_row(rows, queued=0, cached_pages=0):
    pool_tokens = 16 * (cached_pages or 4 * rows)
    rig = Rig(pool_tokens, rows=rows, page_size=16, prefill_tokens=16384)
    rig.run(*(request(-id, [id] * 256, 1) for id in range(1, cached_pages // 16 + 1)))
    rig.tell(*(request(id, [id] * (1 + id % 16), 40) for id in range(rows + queued)))
    for _ in range(3):
        rig.finish()
    scheduler, [step], lines = rig.scheduler, rig.steps, 0

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    earlier = sys.gettrace()
    sys.settrace(count)
    try:
        for _ in range(STEPS):
            scheduler.receive(StepFinished(step.number, pack([DRAWN]) * rows), 0.0)
            [step] = [message for _, message in scheduler.advance(0.0) if type(message) is Step]
    finally:
        sys.settrace(earlier)
    assert step.counts == pack([1]) * rows
    return lines / STEPS / rows


def test_it_grows_no_faster_than_the_rows_and_not_with_the_queue_or_the_tree():
    few = lines_per_row(32)
    assert lines_per_row(320) <= few
    assert lines_per_row(32, queued=2000) == lines_per_row(32, queued=20) < 1.05 * few
    assert lines_per_row(32, cached_pages=2048) == lines_per_row(32, cached_pages=256) < 1.1 * few
