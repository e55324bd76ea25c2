"""The ops of onnxruntime-genai, and decoders with inputs for their caches. ONNX Runtime is the judge."""

import copy

import numpy as np
import onnx
import onnxruntime
import pytest

from mstrain import LoRA, Model, ModelError
from tests.formats.onnx.files import assert_near, load, model_of, normal, run_file, run_onnxruntime

IDS = np.random.default_rng(0).integers(20, size=(2, 7))
MASK = (np.arange(7) < np.array([[7], [5]])).astype(np.int64)


def tables(pairs):
    angles = (np.arange(64)[:, None] * 100.0 ** -(np.arange(pairs) / pairs)).astype(np.float32)
    return {"cos": np.cos(angles), "sin": np.sin(angles)}


def assert_as_in_the_runtime(source, *arrays):
    for found, expected in zip(run_file(load(source), *arrays), run_onnxruntime(source, *arrays), strict=True):
        assert_near(found, expected)


def test_norms():
    text = """(float[2, 3, 8] x, float[2, 3, 8] skip) => (float[2, 3, 8] y, float[2, 3, 8] total) {
        first = SimplifiedLayerNormalization<axis = -1, epsilon = 0.1>(x, scale)
        y, , , total = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 0.2>(first, skip, scale, bias)
    }"""
    assert_as_in_the_runtime(model_of(text, scale=normal(8), bias=normal(8, seed=1)), *normal(2, 2, 3, 8))


@pytest.mark.parametrize(
    ("shape", "options", "pairs", "positions"),
    [
        ([2, 3, 16], "interleaved = 0", 4, [[0, 1, 2], [5, 7, 9]]),
        ([2, 3, 16], "interleaved = 1, num_heads = 2, rotary_embedding_dim = 4", 2, [3]),
        ([2, 5, 3, 8], "interleaved = 1", 4, [[0, 1, 2], [5, 7, 9]]),
    ],
)
def test_rotary_embedding(shape, options, pairs, positions):
    text = f"(float{shape} x) => (float{shape} y) {{ y = com.microsoft.RotaryEmbedding<{options}>(x, at, cos, sin) }}"
    assert_as_in_the_runtime(model_of(text, at=np.int64(positions), **tables(pairs)), normal(*shape))


@pytest.mark.parametrize(
    ("options", "pairs", "past", "last"),
    [("local_window_size = 3", 16, 0, [4, 4]), ("rotary_interleaved = 1, scale = 0.3", 8, 4, [4, 2])],
)
def test_group_query_attention(options, pairs, past, last):
    length, cache = 5 - past, f"float[2, 2, {past}, 32]"
    text = f"""(float[2, {length}, 256] x, {cache} keys, {cache} values) => (float[2, {length}, 128] y) {{
        y, k, v = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2, do_rotary = 1, {options}>(
            x, , , keys, values, last, total, cos, sin
        )
    }}"""
    source = model_of(text, last=np.int32(last), total=np.int32(5), **tables(pairs))
    assert_as_in_the_runtime(source, normal(2, length, 256), *normal(2, 2, 2, past, 32))
    source.graph.node[0].attribute.append(onnx.helper.make_attribute("softcap", 30.0))
    with pytest.raises(ModelError, match="softcap"):
        load(source)


def test_a_quantised_table_stays_tied_to_the_output_layer():
    text = """(int64[2, 7] ids) => (float[2, 7, 20] y) {
        table = Reshape(levels, shape)
        x = com.microsoft.GatherBlockQuantized<bits = 4, block_size = 32>(table, ids, scales)
        y = com.microsoft.MatMulNBits<K = 64, N = 20, bits = 4, block_size = 32>(x, levels, scales)
    }"""
    levels = np.random.default_rng(0).integers(256, size=(20, 2, 16), dtype=np.uint8)
    source = model_of(text, 21, levels=levels, shape=np.int64([20, 32]), scales=normal(20, 2))
    assert_as_in_the_runtime(source, IDS)
    assert Model.load(source.SerializeToString()).trainable_names == ("levels",)


FUSED = """
    count = ReduceSum<keepdims = 0>(attention_mask, ones)
    before = Sub(count, one)
    last = Cast<to = 6>(before)
    sizes = Shape(attention_mask)
    length = Gather(sizes, one)
    total = Cast<to = 6>(length)
    turned = com.microsoft.RotaryEmbedding(q, position_ids, cos, sin)
    mixed, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention<
        num_heads = 1, kv_num_heads = 1, do_rotary = 1, local_window_size = 4
    >(q, k, turned, "past_key_values.0.key", "past_key_values.0.value", last, total, cos, sin)
"""
SPELT = """
    places = Gather(place_table, position_ids)
    placed = Add(k, places)
    new_keys = Unsqueeze(placed, ones)
    queries = Unsqueeze(q, ones)
    "present.0.key" = Concat<axis = 2>("past_key_values.0.key", new_keys)
    "present.0.value" = Concat<axis = 2>("past_key_values.0.value", queries)
    keys = Transpose<perm = [0, 1, 3, 2]>("present.0.key")
    scores = MatMul(queries, keys)
    past_sizes = Shape("past_key_values.0.key")
    start = Gather(past_sizes, two)
    sizes = Shape(attention_mask)
    total = Gather(sizes, one)
    columns = Range(zero, total, one)
    numbers = Range(start, total, one)
    rows = Unsqueeze(numbers, ones)
    earlier = LessOrEqual(columns, rows)
    counts = Cast<to = 9>(attention_mask)
    spread = Unsqueeze(counts, middle)
    seen = And(earlier, spread)
    masked = Where(seen, scores, lowest)
    shares = Softmax(masked)
    heads = MatMul(shares, "present.0.value")
    mixed = Squeeze(heads, ones)
"""


def decoder(attention):
    # The fused layer rotates its values too, as a test of positions. So its results depend on where a text starts.
    text = f"""(
        int64[n, t] input_ids, int64[n, all] attention_mask, int64[n, t] position_ids,
        float[n, 1, past, 16] "past_key_values.0.key", float[n, 1, past, 16] "past_key_values.0.value"
    ) => (float[n, t, 20] logits, float[n, 1, all, 16] "present.0.key", float[n, 1, all, 16] "present.0.value") {{
        x = Gather(table, input_ids)
        q = MatMul(x, q_proj)
        k = MatMul(x, k_proj)
        {attention}
        y = Add(x, mixed)
        logits = MatMul(y, head)
    }}"""
    numbers = {"zero": 0, "one": 1, "two": 2, "ones": [1], "middle": [1, 2]}
    shapes = {"table": (20, 16), "q_proj": (16, 16), "k_proj": (16, 16), "head": (16, 20), "place_table": (64, 16)}
    weights = {name: normal(*shape, seed=seed) / 2 for seed, (name, shape) in enumerate(shapes.items())}
    integers = {name: np.int64(value) for name, value in numbers.items()}
    return model_of(text, lowest=np.float32(-1e30), **integers, **weights, **tables(8)).SerializeToString()


class Runtime:
    """Feeds a file the next tokens, with the cache of those before."""

    def __init__(self, source, examples):
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        self.session = onnxruntime.InferenceSession(source, options)
        self.cache, self.mask = [np.zeros((examples, 1, 0, 16), np.float32)] * 2, np.zeros((examples, 0), np.int64)

    def __call__(self, ids, mask=None):
        positions = self.mask.shape[1] + np.indices(ids.shape)[1]
        self.mask = np.hstack([self.mask, np.ones_like(ids) if mask is None else mask])
        names = (spec.name for spec in self.session.get_inputs())
        logits, *self.cache = self.session.run(None, dict(zip(names, (ids, self.mask, positions, *self.cache))))
        return logits


def interface(source):
    graph = onnx.load_from_string(source).graph
    return [*graph.input, *graph.output]


@pytest.mark.parametrize("attention", [FUSED, SPELT], ids=["fused", "spelt"])
def test_a_decoder_trains_without_its_cache_and_exports_with_it(attention, tmp_path):
    model, real = Model.load(source := decoder(attention)), MASK == 1
    assert [spec.name for spec in (*model.inputs, *model.outputs)] == ["input_ids", "attention_mask", "logits"]
    assert set(model.trainable_names) - {"place_table"} == {"table", "q_proj", "k_proj", "head"}
    assert_near(before := model(IDS, MASK)[real], Runtime(source, 2)(IDS, MASK)[real])
    model.compile("adam", "cross_entropy", learning_rate=0.05, lora=LoRA(rank=2))
    model.fit((IDS, MASK), np.where(MASK, np.roll(IDS, -1, 1), -100), epochs=2, verbose=False)
    assert np.abs(model(IDS, MASK)[real] - before).max() > 0.1

    copy.deepcopy(model).export(path := tmp_path / "tuned.onnx")
    assert interface(path.read_bytes()) == interface(source)
    assert_near(Runtime(path, 2)(IDS, MASK)[real], model(IDS, MASK)[real])
    assert_near(Model.load(path)(IDS, MASK), model(IDS, MASK))
    for prompt in (IDS[:1, :1], np.tile(IDS[:1], 6)):
        runtime, ids = Runtime(path, 1), [prompt]
        for _ in range(8):
            ids.append(runtime(ids[-1])[:, -1:].argmax(-1))
        np.testing.assert_array_equal(model.generate(prompt, max_tokens=8), np.hstack(ids[1:]))
    with pytest.raises(ValueError, match="at most 64 tokens"):
        model.generate([1] * 65)


def test_padding_on_the_left_moves_no_position():
    model = Model.load(decoder(SPELT))
    assert_near(model(np.roll(IDS, 2, 1), np.roll(MASK, 2, 1))[1, 2:], model(IDS, MASK)[1, :5])


def test_asking_for_the_cache_keeps_its_inputs():
    assert len(Model.load(decoder(SPELT), outputs=["logits", "present.0.key"]).inputs) == 5
    assert len(Model.load(decoder(SPELT), outputs="logits").inputs) == 2
