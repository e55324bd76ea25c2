"""`generate` and `stream`, judged by running the whole text again for each token."""

import copy

import numpy as np
import pytest
import tokenizers

import mstrain
from mstrain import Model, ModelError, kernels
from mstrain.session.generating import caches
from mstrain.session.generating.sampling import Sampler
from mstrain.session.programs import program
from mstrain.session.programs.lowering import lower
from mstrain.session.programs.schedule import schedule
from mstrain.session.programs.spec import Goal, ProgramSpec
from tests.formats.hugging_face.files import IDS, MASK, WORDS, bert_folder, llama_folder

LONGEST = 48
PROMPT = np.random.default_rng(1).integers(5, len(WORDS), 35).tolist()


def decoder(folder, **settings):
    usual = {"max_position_embeddings": LONGEST, "tie_word_embeddings": False, "eos_token_id": None}
    llama_folder(folder, layers=2, **usual | settings)
    (folder / "tokenizer_config.json").write_text(
        '{"chat_template": "{% for m in messages %}{{ m.content }} [SEP] {% endfor %}'
        '{% if add_generation_prompt %}[CLS]{% endif %}"}'
    )
    model = Model.load(folder)
    # Larger norms make each token depend more on those before it.
    model.set_weights({name: 2 + value for name, value in model.get_weights().items() if value.ndim == 1})
    return model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return decoder(tmp_path_factory.mktemp("llama"))


def assert_greedy(model, prompt, count=10):
    new = model.generate(prompt, max_tokens=count)
    text = [*prompt, *new[:-1]]
    ids = np.pad(text, (0, LONGEST - len(text)))[None]
    logits = model(ids, np.arange(LONGEST)[None] < len(text))[0]
    assert new == logits[len(prompt) - 1 : len(text)].argmax(-1).tolist()
    return new


def test_any_prompt_gives_the_greedy_tokens_without_compiling(model, monkeypatch):
    assert len(set(assert_greedy(model, PROMPT))) > 1
    monkeypatch.setattr(program, "compile_spec", None)
    for length in (1, 2, 32, 33, 34):
        assert len(assert_greedy(model, PROMPT[:length], 12)) == 12


@pytest.mark.parametrize(
    "settings", [{"model_type": "mistral", "architectures": [], "sliding_window": 3}, {"attention_dropout": 0.1}]
)
def test_a_window_and_a_decoder_without_a_cache(settings, tmp_path):
    assert_greedy(decoder(tmp_path, **settings), PROMPT)


def test_without_kernels(model, monkeypatch):
    expected = model.generate(PROMPT, max_tokens=6)
    monkeypatch.setenv("MSTRAIN_KERNELS", "xla")
    assert copy.deepcopy(model).generate(PROMPT, max_tokens=6) == expected


@pytest.mark.skipif(not kernels.enabled(), reason="needs the CPU kernels")
def test_a_step_is_one_program_that_writes_its_caches_in_place(model):
    graph = model._network.graph
    step = caches.cached_step(graph, caches.key_types(graph), 1, 64)
    (only,) = schedule(lower(ProgramSpec(Goal.PREDICT, step, ((1, 1), (), ())))).programs
    assert set(only.aliases.values()) == set(step.updates)


def test_forms_of_prompts(model):
    ids = model.generate([5, 6, 3, 2], max_tokens=8)
    text = model.tokenizer.decode(ids)
    assert model.generate("the cat [SEP] [CLS]", max_tokens=8) == text
    assert model.generate([{"role": "user", "content": "the cat"}], max_tokens=8) == text
    assert model.generate(np.array([[5, 6, 3, 2]]), max_tokens=8).tolist() == [ids]
    assert list(model.stream([5, 6, 3, 2], max_tokens=8)) == ids
    assert "".join(model.stream("the cat [SEP] [CLS]", max_tokens=8)) == text
    assert model.generate("the", max_tokens=0) == ""


def test_stops(model, tmp_path):
    ids = model.generate(PROMPT)
    assert len(PROMPT) + len(ids) == LONGEST + 1
    assert decoder(tmp_path, eos_token_id=[ids[3]]).generate(PROMPT) == ids[: ids.index(ids[3]) + 1]


def test_streams_whole_characters(model, monkeypatch):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    bytewise = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(alphabet, range(256))), []))
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    twin = copy.deepcopy(model)
    twin.tokenizer = bytewise
    monkeypatch.setattr(mstrain.model.Generation, "_tokens", lambda _: iter(bytewise.encode("é🙂a€").ids[:-1]))
    assert list(twin.stream("!")) == ["é", "🙂", "a", "\ufffd"]


def test_streams_do_not_share_a_cache(model):
    prompts = PROMPT[:4], PROMPT[4:9]
    pairs = zip(*(model.stream(prompt, max_tokens=6) for prompt in prompts))
    assert list(map(list, zip(*pairs))) == [model.generate(prompt, max_tokens=6) for prompt in prompts]


def test_from_a_callback_with_live_adapters(model):
    answers = []

    class Asking(mstrain.callbacks.Callback):
        def on_train_epoch_end(self, run):
            answers.append(assert_greedy(run.model, PROMPT[:3]))

    twins = copy.deepcopy(model), copy.deepcopy(model)
    for twin, callbacks in zip(twins, ([], [Asking()])):
        twin.compile("adam", "cross_entropy", learning_rate=0.1, lora=mstrain.LoRA(rank=2))
        twin.fit((IDS, MASK), np.full_like(IDS, 7), epochs=4, callbacks=callbacks, verbose=False)
    np.testing.assert_equal(*(twin.get_weights() for twin in twins))
    assert answers[-1] != model.generate(PROMPT[:3], max_tokens=10)


def test_sampling(model):
    drawn = [model.generate([5], max_tokens=20, temperature=2, seed=seed) for seed in (0, 0, 1)]
    assert drawn[0] == drawn[1] != drawn[2]
    logits = np.log(np.float32([0.1, 0.5, 0.15, 0.25])) * 2
    for top_p, expected in ((1, [0.1, 0.5, 0.15, 0.25]), (0.7, [0, 2 / 3, 0, 1 / 3]), (0, [0, 1, 0, 0])):
        choose = Sampler(2, top_p, 0)
        counts = np.bincount([choose(logits) for _ in range(3000)], minlength=4)
        np.testing.assert_allclose(counts / 3000, expected, rtol=0.15)
    with pytest.raises(FloatingPointError, match="not finite"):
        choose(np.float32([1, np.nan]))


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        ([5] * 49, {}, ValueError, "at most 48 tokens, got 49"),
        ("", {}, ValueError, "no tokens"),
        ([12], {}, ValueError, "prompt: expected ids from 0 to 11, got 12"),
        (["the", "cat"], {}, TypeError, "expected one text"),
        ([[5], [6]], {}, TypeError, "one row of token ids"),
        ([{"role": "user"}], {}, ValueError, r"prompt\[0\]"),
        ([5], {"top_p": 2}, ValueError, "top_p"),
        ([5], {"temperature": -1}, ValueError, "temperature"),
    ],
)
def test_bad_arguments(model, prompt, options, error, message):
    with pytest.raises(error, match=message):
        model.stream(prompt, **options)


def test_other_models_are_refused(model, tmp_path):
    with pytest.raises(ModelError, match="expected a language model"):
        Model.load(bert_folder(tmp_path)).generate("the cat")
    table = {"table": np.eye(4, dtype=np.float32)}
    both_ways = Model.from_jax(lambda p, ids: p["table"][ids][:, ::-1], table, np.zeros((1, 2), np.int32))
    with pytest.raises(ModelError, match="see those after them"):
        both_ways.generate([1])
    with pytest.raises(ValueError, match="no tokenizer"):
        both_ways.generate("the cat")
