import numpy as np
import pytest

from mstrain.data.batches import Stream

X, MASK, Y = np.zeros((4, 3)), np.ones((4, 3)), np.arange(4)


@pytest.mark.parametrize(
    ("batch", "names", "x"),
    [
        ([X, Y], ["input"], X),
        ({"image": X, "label": Y}, ["input"], X),
        ({"ids": X, "mask": MASK, "labels": Y}, ["ids", "mask"], {"ids": X, "mask": MASK}),
        (((X, MASK), Y), ["ids", "mask"], (X, MASK)),
    ],
)
def test_a_streams_batch_is_parted_into_inputs_and_labels(batch, names, x):
    np.testing.assert_equal(next(Stream([batch]).epoch()), (x, Y, None))
    np.testing.assert_equal(next(Stream([batch], input_names=names).inputs()), x)


def test_an_input_that_is_named_as_labels_are_is_kept_for_predict():
    assert next(Stream([{"source": X, "target": MASK}], input_names=["source", "target"]).inputs()).keys() == {
        "source",
        "target",
    }


@pytest.mark.parametrize(
    ("batch", "message"),
    [((X[0], 3), "got one example at position 0"), ({"a": X, "b": Y}, r"got the keys \['a', 'b'\]"), (X, "ndarray")],
)
def test_what_is_no_labelled_batch_is_refused(batch, message):
    with pytest.raises(ValueError, match=message):
        next(Stream([batch]).epoch())


def test_a_dict_may_hold_weights_and_labels_by_output_name():
    batch = {"target": X, "mask": MASK, "score": Y, "sample_weight": Y + 1}
    parted = next(Stream([batch], input_names=["target", "mask"], output_names=["score"]).epoch())
    np.testing.assert_equal(parted, ({"target": X, "mask": MASK}, {"score": Y}, Y + 1))
