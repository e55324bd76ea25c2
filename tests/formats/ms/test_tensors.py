"""How tensors are stored: packed, indexed, sparse, quantised and external."""

import numpy as np
import pytest

from mstrain import LoRA, Model, ModelError
from mstrain.formats import ms
from mstrain.graph import Quantized
from tests.formats.ms.files import File
from tests.helpers import LITE, run_graph

LEVELS = np.array([[3, 3, -4], [3, 0, 3], [3, 3, 3], [1, 3, 3]])


def bits(*fields, order="big"):
    """Bytes from (value, width) pairs."""
    text = "".join(format(value, f"0{width}b")[:: 1 if order == "big" else -1] for value, width in fields)
    return np.packbits(list(map(int, text)), bitorder=order).tobytes()


def weight_of(
    dims=LEVELS.shape, dtype=np.int8, folder=None, version="MindSpore Lite 2.0.0", transpose_b=False, **fields
):
    file = File()
    x = file.input((1, dims[int(transpose_b)]))
    y = file.node("MatMulFusion", x, file.tensor("w", dtype, dims=dims, **fields), transpose_b=transpose_b)
    return ms.read(file.bytes(y, version=version), folder).graph.tensors["w"]


def params(width, **more):
    return [{"scale": 0.5, "zeroPoint": 3, "numBits": width, **more}]


TABLE = [(value + 4, 3) for value in (-4, 0, 1, 3)]


@pytest.mark.parametrize(
    "fields",
    [
        {"data": LEVELS.astype("i1").tobytes(), "quantParams": params(8, varCorr=2, meanCorr=1)},
        {"data": LEVELS.astype("i2").tobytes(), "quantParams": params(16), "dtype": np.int16},
        {"data": bits(*((v + 4, 3) for v in LEVELS.flat), order="little"), "quantParams": params(3)},
        {
            "data": bits(*((v + 1024, 11) for v in LEVELS.flat), order="little"),
            "quantParams": params(11),
            "dtype": "i2",
        },
        {
            "data": bits((4, 3), *TABLE, *(([-4, 0, 1, 3].index(v), 2) for v in LEVELS.flat)),
            "quantParams": params(3),
            "weightQuantCompressType": "INDEXING",
        },
        {
            "data": bits((3, 8), (3, 32), (3, 3), *TABLE[:3], (0, 2), (1, 2), (2, 2), (2, 3), (1, 3), (4, 3)),
            "quantParams": params(3),
            "weightQuantCompressType": "SPARSE",
        },
    ],
    ids=["int8", "int16", "3 bits", "11 bits", "indexed", "sparse"],
)
def test_every_coding_gives_the_same_weight(fields):
    weight = weight_of(**fields)
    assert isinstance(weight, Quantized)
    np.testing.assert_array_equal(weight, (LEVELS - 3) * 0.5)


@pytest.mark.parametrize(("kind", "most_bytes"), [("4 bits", 0.51), ("float16", 2.01)])
def test_a_frozen_weight_keeps_its_few_bits(kind, most_bytes):
    rng, file = np.random.default_rng(0), File()
    levels, x = rng.integers(-8, 8, (300, 301)), rng.standard_normal((2, 300), np.float32)
    expected = (levels - 3) * 0.5
    if kind == "float16":
        weight = file.constant(np.float16(expected), "w")
    else:
        data = bits(*((level + 8, 4) for level in levels.flat), order="little")
        weight = file.tensor("w", np.int8, dims=levels.shape, data=data, quantParams=params(4))
    model = Model.load(file.bytes(file.node("MatMulFusion", file.input(x.shape), weight)))
    model.compile("sgd", "mse", lora=LoRA())
    np.testing.assert_allclose(model(x), x @ expected, atol=1e-3)
    np.testing.assert_array_equal(model.get_weights()["w"], expected)
    assert model._network.store.values["w"].nbytes <= most_bytes * levels.size


def test_clusters():
    weight = weight_of(data=(LEVELS - 124).astype("i1").tobytes(), quantClusters=np.arange(8.0) ** 2)
    np.testing.assert_array_equal(weight, (LEVELS + 4) ** 2)


@pytest.mark.parametrize(
    ("transpose_b", "version"), [(False, "MindSpore Lite 2.0.0"), (True, "MindSpore Lite 2.0.0"), (False, "")]
)
def test_the_reader_of_a_weight_tells_its_channel_axis(transpose_b, version):
    channels = [{"scale": scale, "varCorr": gain, "meanCorr": 1} for scale, gain in ((1, 2), (2, 11), (3, 1))]
    square = LEVELS[:3].astype("i1")
    weight = weight_of((3, 3), version=version, transpose_b=transpose_b, data=square.tobytes(), quantParams=channels)
    np.testing.assert_array_equal(weight, square * np.reshape([2, 2, 3], (3, 1) if transpose_b else 3) + 1)


@pytest.mark.parametrize("fields", [{"weightQuantCompressType": "FSE"}, {"enableHuffmanCode": True}])
def test_entropy_coding_is_refused_by_name(fields):
    with pytest.raises(ModelError, match=r"tensor 'w': its (FSE|Huffman) coding"):
        weight_of(data=bytes(12), quantParams=params(8), **fields)


def test_a_few_bytes_cannot_ask_for_gigabytes():
    with pytest.raises(ModelError, match="256 times the file's size"):
        weight_of((2**14, 2**14), data=bits((1, 3), (0, 3)), quantParams=params(3), weightQuantCompressType="INDEXING")


def test_too_few_bytes():
    with pytest.raises(ModelError, match="needs 48 bytes, but it has 47"):
        weight_of(dtype=np.float32, data=bytes(47))


def test_tensors_are_views_of_the_file():
    data = (LITE / "cnn_infer.ms").read_bytes()
    assert np.shares_memory(ms.read(data).graph.tensors["0.weight"], np.frombuffer(data, np.uint8))


def test_external_data_stays_inside_the_folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    for path in (folder / "m.msw", tmp_path / "outside.msw"):
        path.write_bytes(bytes(4096) + LEVELS.astype("f").tobytes())
    (folder / "link.msw").symlink_to(tmp_path / "outside.msw")

    def load(location, folder=folder, offset=4096):
        return weight_of(
            dtype="f", folder=folder, externalData=[{"location": location, "offset": offset, "length": 48}]
        )

    np.testing.assert_array_equal(load("m.msw"), LEVELS)
    for location in ("../outside.msw", str(tmp_path / "outside.msw"), "link.msw"):
        with pytest.raises(ModelError, match="outside the model's folder"):
            load(location)
    for arguments, cause in (
        (("gone",), "missing"),
        (("m.msw", None), "from its path"),
        (("m.msw", folder, 4100), "lie outside"),
    ):
        with pytest.raises(ModelError, match=cause):
            load(*arguments)


def test_int8_inputs_and_outputs_keep_their_type():
    file = File()
    y = file.node(
        "Activation", file.input((1, 3), np.int8, quantParams=params(8)), dtype=np.int8, activation_type="RELU"
    )
    file.tensors[y]["quantParams"] = [{"scale": 0.25, "zeroPoint": -128}]
    (found,) = run_graph(ms.read(file.bytes(y)).graph, np.array([[-5, 4, 127]], np.int8))
    np.testing.assert_array_equal(found, np.array([[-128, -126, 120]], np.int8), strict=True)
