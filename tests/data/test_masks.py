import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image, ImageOps

import mstrain
from mstrain.data import ImageMasks
from tests.data.loading import everything, takes

CLASSES = np.random.default_rng(0).integers(3, size=(4, 4, 6)).repeat(4, 1).repeat(4, 2).astype(np.uint8)
COLORS = np.array([(0, 0, 0), (0, 128, 0), (128, 0, 0)], np.uint8)
OPTIONS = {"size": (16, 24), "normalize": "none"}


def with_palette(classes, order=(0, 1, 2)):
    mask = Image.fromarray(np.argsort(order).astype(np.uint8)[classes])
    mask.putpalette(COLORS[list(order)].tobytes())
    return mask


def write(folder, make=Image.fromarray, suffix=".png", **options):
    """Each image's brightness is 100 times its class."""
    for name in ("images", "masks"):
        (folder / name).mkdir()
    for number, classes in enumerate(CLASSES):
        Image.fromarray(classes * 100).save(folder / "images" / f"{number}.PNG", **options)
        make(classes).save(folder / "masks" / f"{number}{suffix}")
    return folder / "images", folder / "masks"


def segmenter(classes=3, step=1, loss="cross_entropy"):
    def forward(weights, x):
        return jnp.einsum("nchw,ck->nkhw", x[:, :, ::step, ::step], weights["w"])

    weights = {"w": np.linspace(-1, 1, 3 * classes, dtype=np.float32).reshape(3, classes)}
    model = mstrain.Model.from_jax(forward, weights, np.zeros((2, 3, 16, 24), np.float32))
    model.compile("sgd", loss)
    return model


@pytest.mark.parametrize(
    "make",
    [
        Image.fromarray,
        with_palette,
        lambda classes: with_palette(classes, np.random.default_rng(classes.sum()).permutation(3)),
        lambda classes: Image.fromarray(classes.astype(np.uint16)),
        lambda classes: Image.fromarray(classes).convert("RGB"),
        lambda classes: Image.fromarray(COLORS[classes]),
        lambda classes: Image.fromarray(
            np.dstack([COLORS[classes] | (classes == 0)[..., None], (classes > 0) * np.uint8(255)])
        ),
        lambda classes: Image.fromarray(classes[::2, ::2]),
    ],
    ids=["grey", "palette", "a palette each", "16 bits", "grey as RGB", "colours", "transparent", "smaller"],
)
def test_masks_of_every_kind_give_class_numbers(tmp_path, make):
    data = ImageMasks(*write(tmp_path, make), **OPTIONS)
    np.testing.assert_array_equal(everything(data)[1], CLASSES)
    assert data.classes == ["0", "1", "2"]


@pytest.mark.parametrize(("mode", "suffix"), [("1", ".png"), ("L", ".bmp"), ("RGB", ".png"), ("L", ".jpg")])
def test_white_on_black_is_class_one(tmp_path, mode, suffix):
    folders = write(tmp_path, lambda classes: Image.fromarray(classes == 2).convert(mode), suffix)
    np.testing.assert_array_equal(everything(ImageMasks(*folders, **OPTIONS))[1], CLASSES == 2)
    with pytest.raises(ValueError, match="255 may be class 1 of the model's 3, or no class"):
        segmenter().fit(ImageMasks(*folders))


@pytest.mark.parametrize(
    ("classes", "step", "loss", "levels", "labels"),
    [
        (3, 4, "cross_entropy", [0, 1, 2], [0, 1, 2]),
        (3, 1, "cross_entropy", [0, 1, 255], [0, 1, -100]),
        (3, 2, mstrain.Loss("cross_entropy", ignore_label=255), [0, 0, 255], [0, 0, 255]),
        (1, 2, "binary_cross_entropy", [0, 0, 255], [0, 0, 1]),
        (3, 2, "dice", [0, 2, 255], [0, 2, -100]),
    ],
)
def test_masks_train_as_arrays_at_the_outputs_size(tmp_path, classes, step, loss, levels, labels):
    data = ImageMasks(*write(tmp_path, lambda classes: Image.fromarray(np.array(levels, np.uint8)[classes])))
    model, judge = segmenter(classes, step, loss), segmenter(classes, step, loss)
    x, y = everything(data.bind(model.inputs, {}))[0], np.array(labels)[CLASSES[:, ::step, ::step]]
    assert dict(model.fit(data, epochs=2, verbose=False)) == dict(judge.fit(x, y, epochs=2, verbose=False))
    assert model.evaluate(data, verbose=False) == judge.evaluate(x, y, verbose=False)
    np.testing.assert_array_equal(model.predict(data), judge.predict(x))


@pytest.mark.parametrize("resize", ["crop", "stretch"])
def test_a_mask_is_cropped_and_mirrored_with_its_image(tmp_path, resize):
    data = ImageMasks(*write(tmp_path), flip=True, random_crop=True, normalize="none", resize=resize)
    data = data.bind(takes(64, 64, 1), {})
    for seed in range(3):
        x, y = everything(data, seed)
        is_unblended = x[..., 0] % 100 == 0
        assert (x[..., 0] == 100 * y)[is_unblended].mean() > 0.99
        assert (y != everything(data)[1]).any()


@pytest.mark.parametrize(("orientation", "is_upright"), [(2, False), (3, False), (6, False), (6, True), (7, False)])
def test_a_mask_is_turned_with_its_photo(tmp_path, orientation, is_upright):
    exif = Image.Exif()
    exif[274] = orientation
    images, masks = write(tmp_path, exif=exif)
    for number in range(len(CLASSES)) if is_upright else ():
        with Image.open(images / f"{number}.PNG") as image:
            Image.fromarray(np.asarray(ImageOps.exif_transpose(image)) // 100).save(masks / f"{number}.png")
    x, y = everything(ImageMasks(images, masks, size=(16, 24) if orientation < 5 else (24, 16), normalize="none"))
    np.testing.assert_array_equal(x[..., 0], 100 * y)


def test_colours_keep_their_numbers_in_data_that_lacks_one(tmp_path):
    folders = write(tmp_path, lambda classes: Image.fromarray(COLORS[classes]))
    model = segmenter()
    model.fit(ImageMasks(*folders), verbose=False)
    assert model.metadata["mask"] == {"values": COLORS.tolist(), "ignore": None}
    (tmp_path / "test").mkdir()
    other = write(tmp_path / "test", lambda classes: Image.fromarray(COLORS[classes & 2]))
    np.testing.assert_array_equal(everything(ImageMasks(*other).bind(model.inputs, model.metadata))[1], CLASSES & 2)
    given = ImageMasks(*folders, values=[(128, 0, 0), (0, 0, 0)], ignore=(0, 128, 0), **OPTIONS)
    np.testing.assert_array_equal(everything(given)[1], np.array([1, -100, 0])[CLASSES])
    with pytest.raises(ValueError, match=r"0.png: \(0, 128, 0\) is not one of the values"):
        ImageMasks(*folders, values=[(128, 0, 0), (0, 0, 0)])


def test_masks_may_lie_beside_their_images(tmp_path):
    images, masks = write(tmp_path, suffix="_mask.png")
    with pytest.raises(ValueError, match="give it as suffix"):
        ImageMasks(images, masks)
    for path in masks.iterdir():
        path.rename(images / path.name)
    np.testing.assert_array_equal(everything(ImageMasks(images, images, suffix="_mask", **OPTIONS))[1], CLASSES)


def test_bad_pairs_are_named(tmp_path):
    images, masks = write(tmp_path)
    digest = ImageMasks(images, masks).digest()
    Image.fromarray(CLASSES[1] * 64).save(masks / "1.png")
    assert ImageMasks(images, masks).digest() != digest
    with pytest.raises(ValueError, match=r"1\.png: 64 would be class 64, and the model has the classes 0 to 2"):
        segmenter().fit(ImageMasks(images, masks))
    (masks / "1.png").write_text("no picture")
    Image.new("L", (16, 16)).save(masks / "2.png")
    with pytest.raises(ValueError, match=r"(?s)2 of the 4 pairs.*1.png.*2.png.*16 by 16 pixels does not fit"):
        ImageMasks(images, masks)
    (masks / "3.png").rename(masks / "9.png")
    with pytest.raises(ValueError, match=r"(?s)3.PNG: it has no mask.*9.png: it has no image"):
        ImageMasks(images, masks)


def test_a_new_head_forgets_the_colours_and_new_classes_extend_them(tmp_path):
    folders = write(tmp_path, lambda classes: Image.fromarray(COLORS[classes]))
    model = mstrain.Model.from_jax(
        lambda w, x: x @ w["w"], {"w": np.ones((3, 2), np.float32)}, np.zeros((1, 16, 24, 3), "f")
    )
    model.metadata["mask"] = {"values": COLORS[[0, 2]].tolist()}
    for wider, values, numbers in [
        (model.replace_head(3), None, [0, 1, 2]),
        (model.add_classes("2"), COLORS[[0, 2, 1]], [0, 2, 1]),
    ]:
        data = ImageMasks(*folders, values=values).bind(wider.inputs, wider.metadata)
        np.testing.assert_array_equal(everything(data)[1], np.array(numbers)[CLASSES])
