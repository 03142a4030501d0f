"""The kernels of non-maximum suppression: `nms`, `multiclass_nms3` and `matrix_nms`.

The last two have two stages. The first makes a list of survivors for each class of each image. The
second keeps the best of each image's lists. Both order equal scores as Paddle does: by a stable
sort for `multiclass_nms3`, and by the moves of `std::partial_sort` for `matrix_nms`.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from sotjit.backends.native.executable.planning import smallest
from sotjit.backends.native.kernels import boxes
from sotjit.backends.native.kernels.arrays import Strided, one_axis
from sotjit.backends.native.kernels.boxes import Box, BoxList
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.plan import PlannedLaunch, StagePlan
from sotjit.backends.native.kernels.registry import implements
from sotjit.backends.native.kernels.sorting import SortItem, SortItems, sort_key
from sotjit.backends.native.kernels.tasks import num_tasks_for
from sotjit.backends.native.llvm.irbuilder import FLOATS, INT, Pointer, Register, Type
from sotjit.prims.lowerings.suppression import COLUMNS, DETECT, SUPPRESS, Decay, Detection, Greedy

_DOUBLE = FLOATS["float64"]
_CYCLES_PER_SCORE = 2


def _single(number: float) -> float:
    """Paddle's attributes are float32, whatever the tensors are."""
    with np.errstate(over="ignore"):
        return float(np.float32(number))


def _resized(x: Register, element: Type) -> Register:
    if x.type.bits == element.bits:
        return x
    return x.cast("fpext" if x.type.bits < element.bits else "fptrunc", element.element)


@kernel
def suppress_boxes(f: KernelBuilder, threshold: float) -> None:
    operands, scratch, _ = f.stage()
    corners, out = f.operands(operands, 2)
    kept, numbers = BoxList(f, scratch, f["length"]), out.to(INT)
    for at in f.range(0, f["length"]):
        numbers[at] = 0
        box = boxes.plain_box(corners + at * f["box_stride"], f["corner_stride"])
        with f.when(kept.has_none(lambda old: boxes.plain_overlap(box, old) > threshold)):  # noqa: B023
            numbers[kept.count] = at
            kept.append(box)
    numbers[f["length"]] = kept.count


@implements(SUPPRESS)
def suppress(vectors: Vectors, x: Strided, out: Strided, *, attrs: Greedy) -> PlannedLaunch:
    plan, length = StagePlan(vectors, [x, out]), x.shape[0]
    assert out.flat_stride == 1
    strides = dict(zip(("box_stride", "corner_stride"), x.strides))
    body = suppress_boxes(vectors, _single(attrs.threshold), length=length, **strides)
    plan.add(body, plan.operands, 1, 1, BoxList.elements(length, vectors))
    return plan.finish()


class _ScoredItems(SortItems):
    """Items whose keys are scores as float64, best first. NaN is neither before nor after any."""

    def before(self, a: SortItem, b: SortItem) -> Register:
        return _score_in(a) > _score_in(b)


def _score_in(item: SortItem) -> Register:
    return item[0].cast("bitcast", _DOUBLE.element)


class _Image:
    """Writes the code that reads one image's operands and its lists of survivors.

    An item's position is `label * length + row`, where `row` is that of its box in the operands.
    """

    def __init__(
        self, f: KernelBuilder, operands: Pointer, number: Register, attrs: Detection, ragged: bool
    ) -> None:
        self.f, self.number, self.attrs, self.ragged = f, number, attrs, ragged
        corners, scores, lists, lengths, counts = f.operands(operands, 5)
        self.start, self.stop = f.variable(INT, 0), f.variable(INT, 0 if ragged else f["length"])
        if ragged:  # The check of these counts may run only after this kernel.
            for k in f.range(0, number + 1):
                count = counts.to(Type("i32"))[k * f["count_stride"]].cast("sext", INT.element)
                self.start.set(self.stop)
                self.stop.set((self.stop + count.at_least(0)).at_most(f["length"]))
        group = 0 if ragged else number
        self._corners = corners + group * f["box_image"]
        self._scores = scores + group * f["score_image"]
        self._lists = self.items(lists) + (self.start + group * f["classes"] * f["room"])
        self.lengths = lengths.to(INT) + number * f["classes"]

    def items(self, memory: Pointer) -> SortItems:
        if isinstance(self.attrs.method, Decay):
            return _ScoredItems(self.f, memory.to(INT), False)
        return SortItems(self.f, memory.to(INT), True)

    def survivors(self, label: Register) -> SortItems:
        return self._lists + label * self.f["room"]

    def scores(self, label: Register, row: Register) -> Pointer:
        return self._scores + (label * self.f["score_class"] + row * self.f["score_row"])

    def corners(self, label: Register, row: Register) -> Pointer:
        return self._corners + (label * self.f["box_class"] + row * self.f["box_row"])

    def box(self, label: Register, item: SortItem) -> Box:
        corners = self.corners(label, item[1] - label * self.f["length"])
        return boxes.detected_box(corners, self.f["box_corner"], self.attrs.normalized)

    def item(self, score: Register, position: Register) -> SortItem:
        if isinstance(self.attrs.method, Decay):
            key = _resized(score, _DOUBLE).cast("bitcast", INT.element)
        else:  # Paddle compares even float64 scores as float32.
            key = sort_key(_resized(score, FLOATS["float32"]), descending=True)
        return self.f.vector([key, position])

    def candidates(self, label: Register, items: SortItems) -> Register:
        """Put a class's best boxes into `items`, in order, and return how many there are."""
        f, least, count = self.f, _single(self.attrs.least_score), self.f.variable(INT, 0)
        decays = isinstance(self.attrs.method, Decay)
        passes = lambda score: (score <= least) ^ 1 if decays else score > least
        for first in f.range(self.start.get(), self.stop.get(), f.lanes):
            may_pass = f.variable(Type("i1"), 1)
            with f.when(f["score_row"].equals(1) & (first + f.lanes <= self.stop)):
                may_pass.set(passes(self.scores(label, first).load(f.lanes)).any())
            with f.when(may_pass):
                for row in f.range(first, (first + f.lanes).at_most(self.stop)):
                    with f.when(passes(score := self.scores(label, row)[0])):
                        items[count] = self.item(score, label * f["length"] + row)
                        count.set(count + 1)
        best = _limited(count.get(), self.attrs.per_class)
        if decays:
            items.partial_sort(best, count.get())
        else:
            with f.when(best < count):
                items.select(best - 1, count.get())
            items.sort(best)
        return best


def _limited(count: Register, limit: int) -> Register:
    return count if limit < 0 else count.at_most(limit)


def _greedy(
    image: _Image, label: Register, items: SortItems, count: Register, kept: BoxList, method: Greedy
) -> Register:
    """List the candidates that clash with no kept one, and return how many there are."""
    f, attrs, survivors = image.f, image.attrs, image.survivors(label)
    threshold, at = f.variable(f.element, _single(method.threshold)), f.variable(INT, 0)
    # No later one could be among the image's best.
    enough = _limited(count, attrs.per_image)
    with f.repeat(lambda: (at < count) & (kept.count < enough)):
        box = image.box(label, item := items[at])
        overlap = lambda old: boxes.detected_overlap(box, old, attrs.normalized)
        with f.when(kept.has_none(lambda old: (overlap(old) <= threshold) ^ 1)):
            survivors[kept.count] = item
            kept.append(box)
            if _single(method.eta) < 1:
                threshold.set((threshold > 0.5).select(threshold * _single(method.eta), threshold))
        at.set(at + 1)
    if image.ragged:  # Paddle lists these by their rows.
        swap = lambda item: item.shuffle(item, [1, 0])
        for k in f.range(0, kept.count):
            items[k] = swap(survivors[k])
        items.sort(kept.count.get())
        for k in f.range(0, kept.count):
            survivors[k] = swap(items[k])
    return kept.count.get()


def _decayed(
    image: _Image, label: Register, items: SortItems, count: Register, seen: BoxList, method: Decay
) -> Register:
    """List the candidates whose decayed scores suffice, and return how many there are.

    A box's note is its largest overlap with a better one.
    """
    f, length, is_linear = image.f, image.f.variable(INT, 0), method.sigma is None
    for at in f.range(0, count):
        box = image.box(label, item := items[at])
        largest, least = f.variable(f.vector_type, 0), f.variable(f.vector_type, int(is_linear))
        for others, notes, mask in seen.vectors():
            overlap = boxes.detected_overlap(box, others, image.attrs.normalized)
            if method.sigma is None:
                ratio = (1 - _resized(overlap, _DOUBLE)) / (1 - _resized(notes, _DOUBLE))
                decay = _resized(ratio, f.element)
            else:  # Only the least exponent matters.
                decay = (notes * notes - overlap * overlap) * _single(method.sigma)
            largest.set(mask.select(largest.at_least(overlap), largest))
            least.set(mask.select(least.at_most(decay), least))
        seen.notes[at] = largest.get().reduce(Register.at_least)
        seen.append(box)
        factor = least.get().reduce(Register.at_most)
        score = _resized(_score_in(item), f.element)
        score *= factor if is_linear else factor.intrinsic("exp")  # The C library's, as in Paddle.
        floor = _single(method.least)
        with f.when(at.equals(0).select(score > floor, (score <= floor) ^ 1)):
            image.survivors(label)[length] = image.item(score, item[1])
            length.set(length + 1)
    return length.get()


@kernel
def suppress_in_classes(f: KernelBuilder, attrs: Detection, ragged: bool) -> None:
    """The task that lists the survivors of its share of all images' classes."""
    operands, scratch, task = f.stage()
    lists = f["images"] * f["classes"]
    for at in f.range(task * lists // f["tasks"], (task + 1) * lists // f["tasks"]):
        image, label = _Image(f, operands, at // f["classes"], attrs, ragged), at % f["classes"]
        image.lengths[label] = 0
        with f.when(label.differs(attrs.background)):
            items = image.items(scratch)
            count = image.candidates(label, items)
            others = BoxList(f, (items + f["length"]).words.to(f.element), f["room"])
            if isinstance(attrs.method, Decay):
                image.lengths[label] = _decayed(image, label, items, count, others, attrs.method)
            else:
                image.lengths[label] = _greedy(image, label, items, count, others, attrs.method)


def _best_of(image: _Image, items: SortItems) -> Iterator[SortItem]:
    """Write a loop over an image's detections, in the order of the result."""
    f, count = image.f, image.f.variable(INT, 0)

    def survivors() -> Iterator[SortItem]:
        for label in f.range(0, f["classes"]):
            for at in f.range(0, image.lengths[label]):
                yield image.survivors(label)[at]

    for item in survivors():
        items[count] = item
        count.set(count + 1)
    best = _limited(count.get(), image.attrs.per_image)
    if isinstance(image.attrs.method, Decay):
        items.partial_sort(best, count.get())
        yield from (items[at] for at in f.range(0, best))
        return
    with f.when(best > 0):
        items.select(best - 1, count.get())
        worst = items[best - 1]
        for item in survivors():
            with f.when(items.before(worst, item) ^ 1):
                yield item


@kernel
def write_detections(f: KernelBuilder, attrs: Detection, ragged: bool) -> None:
    operands, scratch, _ = f.stage()
    out, written = Pointer(operands[5], _DOUBLE), f.variable(INT, 0)
    real = lambda x: _resized(x, _DOUBLE) if x.type.is_float else x.cast("sitofp", _DOUBLE.element)
    for at in f.range(0, (f["rows"] + f["images"]) * COLUMNS):
        out[at] = 0
    for number in f.range(0, f["images"]):
        image, first = _Image(f, operands, number, attrs, ragged), written.get()
        for item in _best_of(image, image.items(scratch)):
            label, row = item[1] // f["length"], item[1] % f["length"]
            decays = isinstance(attrs.method, Decay)
            score = _score_in(item) if decays else image.scores(label, row)[0]
            corners = (image.corners(label, row)[k * f["box_corner"]] for k in range(4))
            index = row * f["classes"] + label if ragged else number * f["length"] + row
            for column, value in enumerate((label, score, *corners, index)):
                out[written * COLUMNS + column] = real(value)
            written.set(written + 1)
        out[(f["rows"] + number) * COLUMNS] = real(written - first)


@implements(DETECT)
def detect(
    vectors: Vectors,
    corners: Strided,
    scores: Strided,
    out: Strided,
    counts: Strided | None = None,
    *,
    attrs: Detection,
    dtypes: tuple[str, ...],
) -> PlannedLaunch:
    vectors = vectors._replace(dtype=dtypes[0])  # Not the result's.
    plan = StagePlan(vectors, [corners, scores, out, *filter(None, [counts])])
    assert out.flat_stride == 1
    (groups, classes, length), ragged = scores.shape, counts is not None
    images, word = counts.size if counts else groups, 8 // vectors.itemsize
    limits = attrs.per_class, attrs.per_image if isinstance(attrs.method, Greedy) else -1
    room = smallest(length, *(n for n in limits if n > 0 and not ragged))  # Of one list.
    lists = plan.temporary(one_axis(groups * classes * room * 2 * word))
    lengths = plan.temporary(one_axis(images * classes * word))
    arrays = [*plan.operands[:2], lists, lengths, plan.operands[-1], plan.operands[2]]
    box_strides = corners.broadcast((*scores.shape, 4)).strides
    fields = dict(images=images, classes=classes, length=length, room=room)
    fields |= zip(("box_image", "box_class", "box_row", "box_corner"), box_strides)
    fields |= zip(("score_image", "score_class", "score_row"), scores.strides)
    fields["count_stride"] = counts.strides[0] if counts else 0
    num_threads = plan.num_threads(scores.size * _CYCLES_PER_SCORE)
    tasks = smallest(num_tasks_for(num_threads), images * classes)
    body = suppress_in_classes(vectors, attrs, ragged, tasks=tasks, **fields)
    plan.add(body, arrays, tasks, num_threads, length * 2 * word + BoxList.elements(room, vectors))
    body = write_detections(vectors, attrs, ragged, rows=out.shape[0] - images, **fields)
    plan.add(body, arrays, 1, 1, classes * room * 2 * word)
    return plan.finish()
