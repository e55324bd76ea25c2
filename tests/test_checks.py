import numpy as np
import pytest

from mstrain import checks
from mstrain.graph.enums import Activation, Layout, Padding, Reduction


@pytest.mark.parametrize(
    ("text", "member"),
    [
        ("ReLU6", Activation.RELU6),
        ("SAME", Padding.SAME),
        ("Channels_Last", Layout.CHANNELS_LAST),
        ("mean", Reduction.MEAN),
    ],
)
def test_enums_come_from_text_in_any_letter_case(text, member):
    assert checks.member("option", text, type(member)) is member


def test_a_wrong_choice_lists_the_options_and_the_nearest():
    with pytest.raises(
        ValueError, match=r"pads: expected one of 'valid', 'same', 'same_lower', got 'SAM'. Did you mean 'same'\?"
    ):
        checks.member("pads", "SAM", Padding)


@pytest.mark.parametrize(
    ("text", "size"),
    [("256MB", 256_000_000), (" 1.5 gib ", 1_610_612_736), ("64k", 64_000), ("100", 100), (2e6, 2_000_000)],
)
def test_sizes(text, size):
    assert checks.byte_size("budget", text) == size
    assert size <= checks.byte_size("budget", checks.size_text(size)) <= size * 1.1


@pytest.mark.parametrize("value", [True, 1.0, "1", None])
def test_only_integers_are_integers(value):
    with pytest.raises(TypeError, match="epochs: expected an integer"):
        checks.integer("epochs", value)


def test_objects_that_are_all_numbers_are_an_array_of_numbers():
    found = checks.numeric("x", np.array([[0.5, True], [2, False]], object))
    assert (found.dtype, found.tolist()) == (np.float64, [[0.5, 1], [2, 0]])
    for stray in (None, "1"):
        with pytest.raises(TypeError, match="x: expected an array of numbers"):
            checks.numeric("x", np.array([0.5, stray], object))
