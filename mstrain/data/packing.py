"""Batches for a decoder in which several examples share a row, so that little of it is padding."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np

from mstrain.data.batches import Arrays, Indexed, RawBatch
from mstrain.data.dataset import Dataset
from mstrain.data.ragged import Ragged
from mstrain.data.text.model import IGNORED
from mstrain.formats.language.layers import ATTENTION_MASK, INPUT_IDS

ROW_TOKENS = 1024
"""A batch with more tokens gets more rows: without the kernels, attention grows with the square of a row."""

_EMPTY = -1
_MOST_IN_A_ROW, _MOST_SIZES, _ROUNDS = 32, 4, 24
_MULTIPLE, _SLACK = 8, 1.01
_WORTH_COMPILING = 4096
"""The padded positions of an epoch that another size must save."""


@dataclass(frozen=True)
class Packed(Indexed):
    """Batches of a decoder's examples. The attention mask numbers the examples of a row, which keeps them apart.

    A batch still has `batch_size` examples. They are swapped among rows until those are about equally long, so an epoch
    mostly has one shape. Training that is not shuffled keeps the order of the examples instead.

    Attributes:
        row_tokens: The most that a row is meant to have, if it has several examples.
    """

    row_tokens: int = ROW_TOKENS

    @cached_property
    def _lengths(self) -> np.ndarray:
        """Those of the examples, and last that of an `_EMPTY` place."""
        return np.append(cast(np.ndarray, self.dataset.lengths), [0])

    @cached_property
    def _positions(self) -> np.ndarray:
        return np.arange(self.count) if self.subset is None else self.subset

    @property
    def _keeps_order(self) -> bool:
        return self.augment and not self.shuffle

    def _dealt(self, order: np.ndarray) -> np.ndarray:
        """The examples as (steps, rows, places), dealt out to each batch's rows in turn."""
        size = min(self.batch_size, self.count)
        in_a_row = np.clip(self.row_tokens // self._lengths[self._positions].mean(), 1, _MOST_IN_A_ROW)
        rows = math.ceil(size / in_a_row)
        places = np.full((self.steps, math.ceil(size / rows) * rows), _EMPTY)
        places[:, :size] = np.append(order, np.full(self.steps * size - len(order), _EMPTY)).reshape(-1, size)
        return places.reshape(self.steps, -1, rows).transpose(0, 2, 1).copy()

    def _balanced(self, order: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        dealt = self._dealt(order)
        if not self._keeps_order:
            _balance(dealt.reshape(-1, dealt.shape[2]), self._lengths, rng)
        return dealt

    @cached_property
    def _plan(self) -> np.ndarray:
        """An arrangement that does not depend on the epoch, and from which the sizes follow."""
        return self._balanced(self._positions, np.random.default_rng(0))

    @cached_property
    def _sizes(self) -> np.ndarray:
        totals = self._lengths[self._plan].sum(2)
        if self._keeps_order:
            totals = np.repeat(totals.max(1), totals.shape[1])
        is_exact = self._keeps_order or self._plan.shape[2] == 1
        return _few_sizes(np.ceil(totals.ravel() * (1 if is_exact else _SLACK) / _MULTIPLE).astype(int) * _MULTIPLE)

    def _arranged(self, epoch: int) -> np.ndarray:
        if self._keeps_order:
            return self._plan
        places = self._plan
        if (order := self._order(epoch)) is not None and self.shuffle:
            fresh = self._balanced(order, np.random.default_rng(order[:_MOST_IN_A_ROW]))
            places = fresh if self._lengths[fresh].sum(2).max() <= self._sizes[-1] else places
        full = self.count // min(self.batch_size, self.count)
        places = places.copy()
        # Rows of one size share their batches. Only rows with as many examples may change places.
        counts = (places[0] != _EMPTY).sum(1)
        for count in np.unique(counts):
            rows = places[:full, counts == count].reshape(-1, places.shape[2])
            rows = rows[np.argsort(-self._sizes.searchsorted(self._lengths[rows].sum(1)), kind="stable")]
            places[:full, counts == count] = rows.reshape(full, -1, places.shape[2])
        if self.shuffle:
            places[:full] = places[self._batch_order(epoch, full)]
        return places

    def rows(self, epoch: int = 0) -> list[np.ndarray]:
        return [places[places != _EMPTY] for places in self._arranged(epoch)]

    def epoch(self, number: int = 0, start: int = 0) -> Iterator[RawBatch]:
        yield from map(self._packed, self._arranged(number)[start:])

    def _packed(self, places: np.ndarray) -> RawBatch:
        shape = len(places), self._sizes[self._sizes.searchsorted(self._lengths[places].sum(1).max())]
        ids, segments, labels = np.zeros(shape, np.int32), np.zeros(shape, np.int32), np.full(shape, IGNORED, np.int32)
        x: Any
        x, y = self.dataset.take(places[places != _EMPTY])
        ends = self._lengths[places].cumsum(1)
        examples = (x[0].examples, y.examples) if isinstance(self.dataset, Arrays) else (x[INPUT_IDS], y)
        for row, place, own_ids, own_labels in zip(*np.nonzero(places != _EMPTY), *examples):
            span = row, slice(ends[row, place] - len(own_ids), ends[row, place])
            ids[span], segments[span], labels[span] = own_ids, place + 1, own_labels
        return RawBatch({INPUT_IDS: ids, ATTENTION_MASK: segments}, labels)


def holds_plain_tokens(dataset: Dataset) -> bool:
    """Whether it has a label for each token, and no mask that says more than each example's length."""
    if not isinstance(dataset, Arrays):
        return bool(dataset.text_model)
    arrays: list[Any] = [*dataset.x, dataset.y]
    if not all(isinstance(part, Ragged) and np.array_equal(part.shapes, arrays[0].shapes) for part in arrays):
        return False
    return dataset.y.dtype.kind in "iu" and all((mask == 1).all() for mask in arrays[1].examples)


def _balance(rows: np.ndarray, lengths: np.ndarray, rng: np.random.Generator) -> None:
    """Pair long rows with short ones, and let each pair swap the two examples that bring them closest. And again."""
    half, places = len(rows) // 2, rows.shape[1]
    if not half or places == 1:
        return
    for turn in range(_ROUNDS):
        totals = lengths[rows].sum(1)
        order = np.argsort(totals, kind="stable")
        # A row whose opposite cannot help it needs other partners.
        short, long = rng.permutation(order[:half]) if turn % 3 else order[:half], order[::-1][:half]
        gaps = totals[long] - totals[short]
        left = abs(gaps[:, None, None] - 2 * (lengths[rows[long]][:, :, None] - lengths[rows[short]][:, None, :]))
        is_swap = (rows[long] != _EMPTY)[:, :, None] & (rows[short] != _EMPTY)[:, None, :]
        left = np.where(is_swap, left, gaps[:, None, None]).reshape(half, -1)
        helps = left.min(1) < gaps
        given, taken = np.divmod(left.argmin(1)[helps], places)
        long, short = long[helps], short[helps]
        rows[long, given], rows[short, taken] = rows[short, taken], rows[long, given]


def _few_sizes(totals: np.ndarray) -> np.ndarray:
    """In rising order: the greatest of `totals`, and those others that save the most padding."""
    totals = np.sort(totals)
    candidates, sizes = np.unique(totals), totals[-1:]
    while len(sizes) < _MOST_SIZES:
        above = sizes.searchsorted(candidates)
        covered = totals.searchsorted(candidates, "right") - totals.searchsorted(np.append([-1], sizes)[above], "right")
        savings = covered * (sizes[above] - candidates)
        if savings.max() < _WORTH_COMPILING:
            break
        sizes = np.sort(np.append(sizes, candidates[savings.argmax()]))
    return sizes
