import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mstrain
from mstrain.callbacks import LambdaCallback
from mstrain.data import AudioFolder, CsvFile, Dataset, ImageFolder, Windows
from tests.data.loading import everything, takes
from tests.data.test_audio import tone, write_wave
from tests.data.test_windows import VALUES, linear

DIGITS = Path(__file__).parents[2] / "examples" / "digits.ms"
SHADES = {"ant": 10, "bee": 60, "cat": 110, "dog": 160, "3": 30, "7": 70}


@pytest.fixture
def folder(tmp_path):
    def make(*names, **options):
        for name in names:
            (tmp_path / "".join(names) / name).mkdir(parents=True, exist_ok=True)
            for number in range(4):
                Image.new("L", (8, 8), SHADES[name]).save(tmp_path / "".join(names) / name / f"{number}.png")
        return ImageFolder(tmp_path / "".join(names), **options)

    return make


def names_by_shade(data):
    order = np.random.default_rng(0).permutation(len(data))
    x, y = data.take(order)
    np.testing.assert_array_equal(data.labels[order], y)
    return {data.classes[number]: round(float(pixels.mean()) * 255) for pixels, number in zip(x, y)}


def test_classes_are_matched_by_name(folder):
    data = folder("cat", "dog") + folder("ant", "dog") + folder("bee")
    assert (len(data), data.classes) == (20, ["ant", "bee", "cat", "dog"])
    bound = pickle.loads(pickle.dumps(data)).bind(takes(8, 8, 1), {})
    assert names_by_shade(bound) == {name: SHADES[name] for name in data.classes}
    assert bound.place(8).endswith("0.png") and "antdog" in bound.place(8)


def test_replay_follows_the_model_after_add_classes(folder):
    old, new = folder("cat", "dog"), folder("ant", "bee", classes=["bee", "ant"])
    model = mstrain.Model.load(DIGITS).replace_head(2)
    model.compile("adam", "cross_entropy")
    model.fit(old, verbose=False)
    with pytest.raises(ValueError, match=r"'bee' is not one of the classes 'cat', 'dog'.*add_classes"):
        model.fit(new + old)
    model = model.add_classes(new.classes)
    model.compile("adam", "cross_entropy")
    model.fit(new + old, validation_split=0.25, verbose=False)
    assert model.metadata["classes"] == ["cat", "dog", "bee", "ant"]
    kept = (np.full((2, 8, 8), SHADES["dog"], np.uint8), [1, 1])
    for data in (new + old, old + new, kept + new, new + (kept[0], ["dog", "dog"])):
        assert names_by_shade(data.bind(model.inputs, model.metadata)).items() <= SHADES.items()


def test_numbered_folders_beside_named_ones(folder):
    data = folder("ant") + folder("3", "7")
    bound = data.bind(takes(8, 8, 1), {"classes": [*map(str, range(10)), "ant"]})
    assert names_by_shade(bound) == {"ant": 10, "3": 30, "7": 70}
    with pytest.raises(ValueError, match="its labels are numbers, and the others are names"):
        data.bind(takes(8, 8, 1), {})


def test_joined_loaders_resume_exactly_and_know_their_order(folder, tmp_path):
    def fitted(data, **options):
        model = mstrain.Model.load(DIGITS).replace_head(3)
        model.compile("adam", "cross_entropy")
        model.fit(data, epochs=2, batch_size=4, verbose=False, **options)
        return model.get_weights()

    a, b = folder("cat", "dog", random_crop=True), folder("ant")
    stop = LambdaCallback(on_train_step_end=lambda run: (run.epoch, run.step) == (1, 1) and run.request_stop())
    fitted(a + b, checkpoint=tmp_path / "run", callbacks=[stop])
    with pytest.raises(ValueError, match="their order"):
        fitted(b + a, checkpoint=tmp_path / "run", callbacks=[LambdaCallback()])
    np.testing.assert_equal(fitted(a + b, checkpoint=tmp_path / "run", callbacks=[LambdaCallback()]), fitted(a + b))


def test_tables_share_columns_and_learn_one_set_of_scales(tmp_path):
    np.savetxt(tmp_path / "a.csv", VALUES[:20], delimiter=",", header="a,b,label")
    np.savetxt(tmp_path / "b.csv", VALUES[20:, ::-1], delimiter=",", header="label,b,a")
    np.savetxt(tmp_path / "all.csv", VALUES, delimiter=",", header="a,b,label")
    data = CsvFile(tmp_path / "a.csv", standardize=True) + CsvFile(tmp_path / "b.csv")
    model, judge = linear((2,), (1,)), linear((2,), (1,))
    with pytest.raises(ValueError, match="records no scales"):
        model.evaluate(data)
    model.fit(data, verbose=False)
    judge.fit(CsvFile(tmp_path / "all.csv", standardize=True), verbose=False)
    np.testing.assert_allclose(model.metadata["table"]["std"], VALUES[:, :2].std(0))
    np.testing.assert_allclose(model.get_weights()["w"], judge.get_weights()["w"], rtol=1e-6)


def test_each_recording_gives_its_own_latest_windows():
    model = linear((4, 3), (3,))
    data = Windows(VALUES[:24], 4, horizon=1, standardize=True) + Windows(VALUES[36:], 4, horizon=1, standardize=True)
    model.fit(data, validation_split=0.25, verbose=False)
    np.testing.assert_allclose(model.metadata["table"]["mean"], VALUES[np.r_[:15, 36:51]].mean(0))


def test_clips_keep_their_own_lengths(tmp_path):
    for name, seconds in [("a/yes/1", 0.1), ("a/yes/2", 0.3), ("b/no/1", 0.2)]:
        write_wave(tmp_path / f"{name}.wav", tone(16000, seconds))
    data = (AudioFolder(tmp_path / "a") + AudioFolder(tmp_path / "b")).bind(takes(None), {})
    x, y = data.take(np.array([1, 2, 0]))
    assert (list(map(len, x)), y.tolist(), data.lengths.tolist()) == ([4800, 3200, 1600], [1, 0, 1], [1600, 4800, 3200])


def test_loaders_of_ones_own_join_too():
    class Ramp(Dataset):
        def __len__(self):
            return 3

        def take(self, indices, rng=None):
            return np.c_[indices, indices].astype(np.float32), indices % 2

    data = Ramp() + Ramp()
    assert everything(data)[1].tolist() == [0, 1, 0, 0, 1, 0]
    model = linear((2,), (2,), "cross_entropy")
    assert model.evaluate(data, verbose=False) == pytest.approx(model.evaluate(Ramp(), verbose=False))


def test_loaders_that_do_not_go_together_are_named(folder):
    inputs = takes(8, 8, 1)
    with pytest.raises(ValueError, match=r"normalize: the loader before it has 'unit', got 'signed'.*same options"):
        (folder("ant") + folder("bee", normalize="signed")).bind(inputs, {})
    with pytest.raises(ValueError, match=r"gives numbers of shape \(8, 8, 1\), and the arrays numbers of shape \(5,\)"):
        (folder("ant") + (np.zeros((2, 5)), ["bee", "bee"])).bind(inputs, {})
    with pytest.raises(TypeError, match="unsupported operand"):
        folder("ant") + "photos"
    data = folder("ant") + folder("bee")
    for loader in data.loaders:
        Path(loader.paths[2]).write_text("no picture")
    with pytest.raises(ValueError, match=r"(?s)ant.2\.png.*bee.2\.png"):
        data.verify()
