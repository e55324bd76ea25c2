import shutil

import numpy as np
import pytest
from PIL import Image

from mstrain.data import CsvFile, ImageFolder, NumpyFile
from mstrain.data.batches import Arrays

X, Y = np.arange(24, dtype=np.uint8).reshape(4, 2, 3), np.array([0, 0, 1, 1])


def images(folder, x, y):
    for number, (pixels, label) in enumerate(zip(x, y)):
        (folder / str(label)).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / str(label) / f"{number}.bmp")


def table(folder, x, y):
    np.savetxt(folder / "rows.csv", np.c_[x.reshape(4, -1), y], delimiter=",")


@pytest.mark.parametrize(
    ("write", "read"),
    [
        (images, ImageFolder),
        (table, lambda folder: CsvFile(folder / "rows.csv", 7)),
        (lambda folder, x, y: np.savez(folder / "a.npz", x=x, y=y), lambda folder: NumpyFile(folder / "a.npz")),
    ],
    ids=["images", "table", "npz"],
)
def test_a_digest_follows_examples_and_labels_but_not_their_place(write, read, tmp_path):
    sets = {"first": (X, Y), "other values": (X ^ (X == 7), Y), "other labels": (X, [0, 1, 1, 1])}
    for name, (x, y) in sets.items():
        (tmp_path / name).mkdir()
        write(tmp_path / name, x, y)
    assert len({read(tmp_path / name).digest() for name in sets}) == 3
    shutil.copytree(tmp_path / "first", tmp_path / "copy", copy_function=shutil.copyfile)
    assert read(tmp_path / "copy").digest() == read(tmp_path / "first").digest()


def test_arrays_are_known_by_content():
    digest = Arrays((X,), Y).digest()
    assert Arrays((np.asfortranarray(X),), Y).digest() == digest
    assert digest not in {Arrays((X[::-1],), Y).digest(), Arrays((X,), Y[::-1]).digest()}
