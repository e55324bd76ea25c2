import gzip
import struct
import tracemalloc

import numpy as np
import pytest

from mstrain.data import IdxFile, NumpyFile
from tests.data.loading import everything, takes

IMAGES = np.random.default_rng(0).integers(256, size=(5, 4, 6), dtype=np.uint8)
X, Y = IMAGES.astype(np.float32), np.array([0, 2, 1, 1, 0], np.uint8)


def idx(array, code=8):
    return struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("stored", [X, np.asfortranarray(X), X.astype(">f8")], ids=["plain", "fortran", "big-endian"])
def test_npz(tmp_path, save, stored):
    save(tmp_path / "d.npz", other=np.arange(3), labels=np.array(list("acbba")), X=stored)
    data = NumpyFile(tmp_path / "d.npz")
    x, y = data.take(np.array([3, 1]))
    np.testing.assert_array_equal(x, X[[3, 1]])
    assert (x.dtype.isnative, y.tolist(), data.metadata) == (True, [1, 2], {"classes": ["a", "b", "c"]})


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_files_are_not_read_whole(tmp_path, save):
    save(tmp_path / "d.npz", x=np.zeros((4000, 1000), np.float32))
    tracemalloc.start()
    NumpyFile(tmp_path / "d.npz").take(np.arange(4))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8e6


@pytest.mark.parametrize("named", [{"x": "x_test"}, {"label": "y_test"}, {"held_out": True}])
def test_naming_one_array_of_a_split_takes_the_other_from_the_same_split(tmp_path, named):
    np.savez(tmp_path / "d.npz", x_train=X + 1, y_train=Y + 1, x_test=X, y_test=Y)
    x, y = NumpyFile(tmp_path / "d.npz", **named).take(np.arange(5))
    np.testing.assert_array_equal(x, X)
    np.testing.assert_array_equal(y, Y)


def test_held_out_examples_never_get_the_training_labels(tmp_path):
    np.savez(tmp_path / "d.npz", train_images=X + 1, train_labels=Y, y=Y, val_images=X)
    assert NumpyFile(tmp_path / "d.npz", x="val_images").labels is None


def test_several_inputs_go_by_name(tmp_path):
    np.savez(tmp_path / "d.npz", ids=IMAGES, mask=X, kind=Y)
    x, y = everything(NumpyFile(tmp_path / "d.npz", "kind"))
    np.testing.assert_equal((x, y), ({"ids": IMAGES, "mask": X}, Y))


def test_npy_in_the_other_layout(tmp_path):
    images = np.stack([X, -X, 2 * X], axis=1)
    np.save(tmp_path / "x.npy", images)
    np.save(tmp_path / "y.npy", Y)
    data = NumpyFile(tmp_path / "x.npy", tmp_path / "y.npy")
    np.testing.assert_equal(everything(data.bind(takes(4, 6, 3), {})), (images.transpose(0, 2, 3, 1), Y))


def test_grey_images_are_flattened_or_unflattened_for_the_model(tmp_path):
    np.save(tmp_path / "flat.npy", X.reshape(5, 24))
    np.save(tmp_path / "square.npy", X)
    np.testing.assert_equal(everything(NumpyFile(tmp_path / "flat.npy").bind(takes(1, 4, 6), {}))[0], X[:, None])
    flat = NumpyFile(tmp_path / "square.npy", normalize="none").bind(takes(24), {})
    np.testing.assert_equal(everything(flat)[0], X.reshape(5, 24))


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress)])
def test_idx_finds_its_labels_and_scales_pixels(tmp_path, suffix, pack):
    (tmp_path / f"t-images-idx3-ubyte{suffix}").write_bytes(pack(idx(IMAGES)))
    (tmp_path / f"t-labels-idx1-ubyte{suffix}").write_bytes(pack(idx(Y)))
    data = IdxFile(tmp_path / f"t-images-idx3-ubyte{suffix}")
    for shape in [(4, 6, 1), (1, 4, 6), (4, 6), (24,)]:
        bound = data.bind(takes(*shape), {})
        np.testing.assert_equal(everything(bound), ((X / 255).reshape(5, *shape), Y))
    assert bound.metadata["image"]["normalize"] == "unit"
    assert everything(data.bind(takes(3, 16, 16), {}))[0].shape == (5, 3, 16, 16)


def test_rows_of_bytes_are_scaled_only_when_asked(tmp_path):
    np.save(tmp_path / "x.npy", IMAGES.reshape(5, 24))
    assert everything(NumpyFile(tmp_path / "x.npy").bind(takes(24), {}))[0].dtype == np.uint8
    scaled = NumpyFile(tmp_path / "x.npy", normalize="signed").bind(takes(24), {})
    np.testing.assert_allclose(everything(scaled)[0], X.reshape(5, 24) / 127.5 - 1, atol=1e-6)


def test_refusals(tmp_path):
    np.savez(tmp_path / "pickle.npz", x=np.array([{}], object))
    np.savez(tmp_path / "uneven.npz", x=X, y=Y[:4])
    np.save(tmp_path / "floats.npy", X)
    (tmp_path / "short").write_bytes(idx(IMAGES)[:-1])
    (tmp_path / "huge.gz").write_bytes(gzip.compress(struct.pack(">HBB2I", 0, 8, 2, 2**31, 2**31)))
    (tmp_path / "text.npz").write_text("hello")
    for load, message in [
        (lambda: NumpyFile(tmp_path / "pickle.npz"), "Pickled objects are never loaded"),
        (lambda: NumpyFile(tmp_path / "uneven.npz"), "'x': 5, 'labels': 4"),
        (lambda: NumpyFile(tmp_path / "floats.npy", normalize="unit"), "uint8 pixels"),
        (lambda: NumpyFile(tmp_path / "text.npz"), "cannot read it as a .npz file"),
        (lambda: IdxFile(tmp_path / "short"), "ends before"),
        (lambda: IdxFile(tmp_path / "huge.gz"), "unpacking needs"),
    ]:
        with pytest.raises(ValueError, match=message):
            load()
