import numpy as np
import pytest

from mstrain.data import Dataset
from mstrain.data.batches import Arrays
from mstrain.data.buckets import batches_of, padded_sizes
from mstrain.data.ragged import Ragged

LENGTHS = np.random.default_rng(0).integers(16_000, 128_001, 203)


@pytest.mark.parametrize(
    ("lengths", "sizes"),
    [
        ([7], [7]),
        (range(1, 32), [31]),
        (range(1, 101), [25, 50, 100]),
        ([18, 20, 500, 512], [20, 512]),
        (range(1, 2**16 + 1), [2**power for power in range(11, 17)]),
    ],
)
def test_padded_sizes(lengths, sizes):
    assert padded_sizes(np.array(lengths)).tolist() == sizes


class Clips(Dataset):
    """Each clip is filled with its number, from 1."""

    lengths = LENGTHS // 100

    def __init__(self, transcripts):
        self.transcripts, self.reads = transcripts, 0

    def __len__(self):
        return len(self.lengths)

    def take(self, indices, rng=None):
        self.reads += len(indices)
        x = [np.full((2, self.lengths[index]), index + 1) for index in indices]
        return x, [np.ones(index % 17, int) for index in indices] if self.transcripts else indices


def in_memory():
    x, y = Clips(True).take(np.arange(len(LENGTHS)))
    return Arrays((Ragged.of("x", x),), Ragged.of("y", y))


@pytest.mark.parametrize("make", [in_memory, lambda: Clips(True), lambda: Clips(False)])
def test_every_epoch_has_all_examples_in_the_same_few_shapes(make):
    batches, shapes, orders = batches_of(make(), 8, shuffle=True), set(), []
    for epoch in range(3):
        orders.append([])
        for x, y, _ in batches.epoch(epoch):
            x = np.asarray(x[0] if isinstance(x, tuple) else x)
            shapes.add((x.shape, np.asarray(y).shape))
            orders[-1] += (rows := x[:, 0, 0] - 1).tolist()
            np.testing.assert_array_equal((x[:, 1] != 0).sum(1), Clips.lengths[rows])
            assert Clips.lengths[rows].max() > x.shape[2] // 2
        assert sorted(orders[-1]) == list(range(203))
    assert len(shapes) == len(padded_sizes(Clips.lengths)) + 1 <= 5
    assert orders[0] != orders[1]


def test_a_loader_that_knows_its_lengths_is_not_read_through():
    clips = Clips(False)
    batches_of(clips, 8)
    assert clips.reads == 2


def test_examples_must_be_alike_but_for_their_lengths():
    with pytest.raises(ValueError, match=r"got shape \(2,\) in example 1 and \(1, 3\) in example 2"):
        Ragged.of("x", [np.ones(2), np.ones((1, 3))])
    with pytest.raises(ValueError, match="examples of one type, got float32, int16"):
        Ragged.of("x", [np.ones(2, np.float32), np.ones(3, np.int16)])
