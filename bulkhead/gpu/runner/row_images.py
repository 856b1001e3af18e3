"""Where each row's images lie in a step, and the host check of that."""

from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from bulkhead.gpu.runner.checks import BadBatch, HostBatch, ImageSpan, Ints, require
from bulkhead.messages.base import count
from bulkhead.messages.config import DeviceConfig
from bulkhead.messages.images import Image
from bulkhead.messages.steps import Admission


class RowImages:
    """The images of each row, on the host."""

    def __init__(self, config: DeviceConfig) -> None:
        self.in_use = False
        """Whether any row has an image. While none has, steps skip all of this."""
        self._spec, rows = config.model.vision, config.limits.max_running_requests
        self._bidirectional = bool(self._spec and self._spec.bidirectional)
        self._images: dict[int, tuple[Image, ...]] = {}
        self._ends = np.zeros(rows, np.int64)
        """Where each row's last image ends."""
        self._shifts = np.zeros(rows, np.int64)
        """From there on, a token's rope position less its index."""

    def admit(self, admissions: Sequence[Admission]) -> None:
        if not (self.in_use or any(admission.images for admission in admissions)):
            return
        for admission in admissions:
            self._ends[admission.row] = self._shifts[admission.row] = 0
            if admission.images:
                self._admit(admission)
        self.in_use = bool(self._ends.any())

    def _admit(self, admission: Admission) -> None:
        row, images, spec = admission.row, admission.images, self._spec
        if spec is None:
            raise BadBatch("a request has an image, and there is no vision tower")
        edges = [0, *(edge for image in images for run in image.runs for edge in run)]
        inside = edges == sorted(edges) and edges[-1] <= count(admission.tokens)
        require(inside, "an image lies outside its prompt, or over another")
        for image in images:
            require(0 < image.tokens <= spec.max_tokens, "an image has too many tokens")
            if spec.mrope_section:
                whole = image.columns > 0 and image.tokens % image.columns == 0
                require(whole and len(image.runs) == 1, "an image's tokens are not a grid")
                self._shifts[row] += _shift_after(image)
        self._images[row], self._ends[row] = images, edges[-1]

    def locate(self, batch: HostBatch) -> HostBatch:
        """Adds the placeholders that the batch computes. Raises `BadBatch`."""
        spans = []
        for row, first, start, end in self._before_last_image(batch):
            for image in self._images[row]:
                passed = 0
                for run_start, run_end in image.runs:
                    low, high = max(start, run_start), min(end, run_end)
                    if low < high:
                        whole = high == run_end or not self._bidirectional
                        require(whole, "a step ends inside an image whose tokens see each other")
                        rows = passed + low - run_start
                        spans.append(ImageSpan(image, rows, first + low - start, high - low))
                    passed += run_end - run_start
        return attrs.evolve(batch, image_spans=tuple(spans)) if spans else batch

    def rope_shifts(self, batch: HostBatch) -> Ints:
        """[tokens, 3]: each token's position in time, height and width, less its index."""
        shifts = self._shifts[batch.rows].repeat(batch.counts)[:, None].repeat(3, axis=1)
        for row, first, start, end in self._before_last_image(batch):
            own, index = shifts[first : first + end - start], np.arange(start, end)
            own[:] = 0
            for image in self._images[row]:
                ((low, high),) = image.runs
                within = index[inside := (low <= index) & (index < high)] - low
                places = np.stack([0 * within, *np.divmod(within, image.columns)], axis=1)
                own[inside] += places - within[:, None]
                own[index >= high] += _shift_after(image)
        return shifts

    def _before_last_image(self, batch: HostBatch) -> Iterator[tuple[int, int, int, int]]:
        """Yields the row, the first token in the step, and the start and end, of such prompts."""
        ends = batch.length_upper_bounds
        starts = ends - batch.counts
        for at in np.flatnonzero(starts < self._ends[batch.rows]):
            yield int(batch.rows[at]), int(batch.counts[:at].sum()), int(starts[at]), int(ends[at])


def _shift_after(image: Image) -> int:
    """An image takes as many rope positions as its longer side has tokens."""
    return max(image.columns, image.tokens // image.columns) - image.tokens
