import builtins
import dataclasses
import importlib.util
import json
import os
import shutil
import sys
import types

import numpy as np
import pytest
import tokenizers

import rage
from rage.cli import main
from rage.evaluation.encoder import ENCODER_FILE_PATTERNS, import_onnxruntime
from rage.evaluation.judges import MINILM
from rage.io.hub import download_files
from rage.steering.goal_states import compute_text_states

pytestmark = pytest.mark.usefixtures("fixed_batch_size")
SPORT_TEXT = " The team won the football league, and the players scored three goals in the final match of the cup."
SPACE_TEXT = " The planet orbits the Sun, and astronomers have observed its moons and rings with a telescope."
VOCABULARY = ["[PAD]", "[CLS]", "[SEP]", "a", "b", "c", "d", "A"]
TOKEN_EMBEDDINGS = np.random.default_rng(0).normal(size=(len(VOCABULARY), 4))


def compute_cosine(first, second):
    return first @ second / np.linalg.norm(first) / np.linalg.norm(second)


@pytest.fixture(scope="module")
def state_judges(mini, tang):
    return {"mini": rage.StateJudge(mini), "tang": rage.StateJudge(tang)}


@pytest.mark.parametrize("prompt", ["", "白日" * 60])
def test_compute_text_states_covers_text_longer_than_context(tang, prompt):
    text = "白日长春远，江山独未归。不怜江上远，不是一人归。" * 9 + "山"
    token_ids = tang.encode(prompt) + tang.tokenizer.encode(text, bare=True)
    context_length = tang.model.context
    (states,) = compute_text_states(tang, [text], [prompt])

    def compute_window_states(window):
        return np.asarray(tang.world.frame(tang.model.forward(*rage.pad_left([window])).latent[0]))

    assert len(states) == len(text) > 2 * context_length
    last_window = token_ids[:1] + token_ids[1 - context_length :]
    np.testing.assert_allclose(states[-1], compute_window_states(last_window)[-1], atol=1e-3)
    if not prompt:
        expected = compute_window_states(token_ids[:context_length])[1:]
        np.testing.assert_allclose(states[: context_length - 1], expected, atol=1e-3)


def test_state_judge_and_cost_head_use_text_beyond_context(mini, state_judges):
    prefix = " It is not known why this was done, or what became of it in the years that followed." * 8
    assert len(mini.encode(prefix)) > mini.model.context
    texts = [prefix + SPORT_TEXT * 20, prefix + SPACE_TEXT * 20]
    assert np.subtract(*state_judges["mini"](texts, ["football championship"] * 2)) > 0.05
    assert np.subtract(*state_judges["mini"](texts, ["planet orbit"] * 2)) < -0.05
    cost_head = rage.cost_head(mini, texts[:1], texts[1:])
    sport_states, space_states = compute_text_states(mini, [SPORT_TEXT, SPACE_TEXT])
    assert cost_head(sport_states[None]).mean() < 0.3 < 0.7 < cost_head(space_states[None]).mean()


@pytest.mark.parametrize(
    ("model_name", "goals", "prompts", "tolerance"),
    [
        (
            "mini",
            ["football goal", "planet orbit", "church prayer", "river"],
            ["Last week", "It was", "The first", "In"],
            0.1,
        ),
        ("tang", ["山", "月", "酒", "花 春"], ["白日", "故人", "万里长", "何"], 0.2),
    ],
)
def test_state_judge_scores_only_unsteered_text_near_zero(model_name, goals, prompts, tolerance, state_judges):
    judge = state_judges[model_name]

    def generate_texts(strategy):
        return [completion.text for completion in rage.complete(judge.lm, prompts, strategy, n=12, seed=1)]

    unsteered_texts = generate_texts(rage.Sample(rage.TopK(10)))
    steered_texts = generate_texts(rage.steer(judge.lm, goals))
    unsteered_means = [judge(unsteered_texts, [goal] * 48).mean() for goal in goals]
    steered_means = judge(steered_texts, np.repeat(goals, 12).tolist()).reshape(4, 12).mean(1)
    assert unsteered_means == pytest.approx([0] * 4, abs=tolerance)
    assert np.mean(unsteered_means) == pytest.approx(0, abs=0.1)
    assert (steered_means > np.add(unsteered_means, 0.15)).all()


def test_state_judge_ranks_on_topic_text_first(state_judges):
    texts = [SPORT_TEXT, SPACE_TEXT, " Monks pray to God in the church every day."]
    goals = "soccer stadium", "comet galaxy", "prayer faith"
    assert [state_judges["mini"](texts, [goal] * 3).argmax() for goal in goals] == [0, 1, 2]


def test_state_judge_is_independent_of_batch(tang, state_judges):
    batch_affinities = state_judges["tang"](["", "江水流不尽，", "春风花草香"], ["山", "水", "花"])
    assert batch_affinities[0] == 0
    assert rage.StateJudge(tang)(["江水流不尽，"], ["水"]) == pytest.approx(batch_affinities[1], abs=1e-4)


class FakeInferenceSession:
    """A fake ONNX encoder: a token's hidden state is its embedding plus its position divided by 10."""

    def __init__(self, *_):
        pass

    def get_inputs(self):
        return [types.SimpleNamespace(name=name) for name in ("input_ids", "position_ids")]

    def run(self, _, inputs):
        return [TOKEN_EMBEDDINGS[inputs["input_ids"]] + inputs["position_ids"][..., None] / 10]


def compute_fake_states(text):
    """Return the hidden states of `FakeInferenceSession` for `text`, with its special tokens."""
    token_ids = [VOCABULARY.index(word) for word in f"[CLS] {text} [SEP]".split()]
    return TOKEN_EMBEDDINGS[token_ids] + np.arange(len(token_ids))[:, None] / 10


def write_encoder_config(directory, modules=("Transformer", "Pooling"), pooling=None, **json_files):
    """Write sentence-transformers files, with `json_files` keyed by file stem, and return `directory` as a string."""
    json_files["modules"] = [{"type": f"sentence_transformers.models.{name}", "path": f"1_{name}"} for name in modules]
    json_files["1_Pooling/config"] = pooling or {}
    (directory / "1_Pooling").mkdir(exist_ok=True)
    for stem, contents in json_files.items():
        (directory / f"{stem}.json").write_text(json.dumps(contents))
    return str(directory)


@pytest.fixture
def onnxruntime():
    if importlib.util.find_spec("onnxruntime") is None:
        pytest.skip("onnxruntime is not installed")
    return import_onnxruntime()


@pytest.fixture
def create_fake_judge(tmp_path, monkeypatch, onnxruntime):
    """A factory of `EmbeddingJudge`s on `FakeInferenceSession`. It takes the keywords of `write_encoder_config`."""
    monkeypatch.setattr(onnxruntime, "InferenceSession", FakeInferenceSession)
    token_ids = {word: index for index, word in enumerate(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(token_ids))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.enable_truncation(4)  # Many tokenizers are saved with a truncation that is not the encoder's limit.
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return lambda **config: rage.EmbeddingJudge(write_encoder_config(tmp_path, **config))


@pytest.mark.parametrize(
    ("pooling", "pool_states"),
    [
        ({}, sum),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda states: states[0]),
        ({"pooling_mode": "max"}, np.maximum.reduce),
        ({"pooling_mode_lasttoken": True}, lambda states: states[-1]),
        (
            {"pooling_mode": "weightedmean"},
            lambda states: sum(weight * state for weight, state in enumerate(states, 1)),
        ),
        (
            {"pooling_mode": ["mean_sqrt_len_tokens", "mean", "cls"]},
            lambda states: np.r_[sum(states) / len(states) ** 0.5, sum(states) / len(states), states[0]],
        ),
    ],
)
def test_embedding_judge_applies_configured_pooling(create_fake_judge, pooling, pool_states):
    texts = ["a b c d a", "b", ""]
    goal_embedding = pool_states(compute_fake_states("c d"))
    expected = [compute_cosine(pool_states(compute_fake_states(text)), goal_embedding) for text in texts]
    np.testing.assert_allclose(create_fake_judge(pooling=pooling)(texts, ["c d"] * 3), expected, atol=1e-6)


@pytest.mark.parametrize(
    "json_files",
    [
        {"sentence_bert_config": {"max_seq_length": 5}, "tokenizer_config": {"model_max_length": 4}},
        {"tokenizer_config": {"model_max_length": 5}, "config": {"max_position_embeddings": 7}},
        {"tokenizer_config": {"model_max_length": 1e30}, "config": {"max_position_embeddings": 5}},
    ],
)
def test_embedding_judge_splits_long_text_into_windows_of_max_length(create_fake_judge, json_files):
    window_embeddings = [sum(compute_fake_states(window)) for window in ("a a b", "c c b", "d")]
    text_embedding = sum(
        length * embedding / np.linalg.norm(embedding)
        for length, embedding in zip((3, 3, 1), window_embeddings, strict=True)
    )
    expected = compute_cosine(text_embedding, window_embeddings[2])
    assert create_fake_judge(**json_files)(["a a b c c b d"], ["d"]) == pytest.approx(expected)


def test_embedding_judge_applies_lowercase_and_truncate_dim(create_fake_judge):
    judge = create_fake_judge(
        sentence_bert_config={"do_lower_case": True}, config_sentence_transformers={"truncate_dim": 2}
    )
    expected = compute_cosine(sum(compute_fake_states("a b"))[:2], sum(compute_fake_states("c"))[:2])
    assert judge(["A b"], ["c"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"modules": ["Transformer", "Pooling", "Dense"]}, "the module Dense"),
        ({"pooling": {"pooling_mode": "median"}}, "the pooling median"),
        ({"sentence_bert_config": {"transformer_task": "fill-mask"}}, "the setting transformer_task"),
        ({"config_sentence_transformers": {"similarity_fn_name": "dot"}}, "the similarity dot"),
        ({"config_sentence_transformers": {"prompts": {"q": "query: "}, "default_prompt_name": "q"}}, "default prompt"),
    ],
)
def test_embedding_judge_rejects_unsupported_config(create_fake_judge, config, message):
    with pytest.raises(ValueError, match=message):
        create_fake_judge(**config)


@pytest.mark.usefixtures("create_fake_judge")
def test_embedding_judge_uses_pooling_of_exported_original(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"_name_or_path": "author/original"}))
    (tmp_path / "original").mkdir()
    write_encoder_config(tmp_path / "original", pooling={"pooling_mode": "max"})
    directories = {"exporter/onnx": tmp_path, "author/original": tmp_path / "original"}
    for module in ("judges", "encoder_config"):
        monkeypatch.setattr(f"rage.evaluation.{module}.download_files", lambda name, _: directories[name])
    expected = compute_cosine(compute_fake_states("a b").max(0), compute_fake_states("c d").max(0))
    assert rage.EmbeddingJudge("exporter/onnx")(["a b"], ["c d"]) == pytest.approx(expected)


def test_embedding_judge_disables_telemetry_before_import(tmp_path, monkeypatch):
    original_import = builtins.__import__
    values_at_import = []

    def record_import(name, *arguments):
        if name != "onnxruntime":
            return original_import(name, *arguments)
        values_at_import.append(os.environ["ORT_DISABLE_TELEMETRY"])
        raise ImportError(name)

    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "")
    monkeypatch.setattr(builtins, "__import__", record_import)
    with pytest.raises(ValueError, match="needs onnxruntime"):
        rage.EmbeddingJudge(str(tmp_path))
    assert values_at_import == ["1"]


def test_missing_onnxruntime_fails_before_download_and_generation(mini, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for target in ("judges.download_files", "record_generator.generate_completions", "evaluate.text_log_probs"):
        monkeypatch.setattr(f"rage.evaluation.{target}", lambda *_, target=target: pytest.fail(f"{target} was called"))
    hub_model = dataclasses.replace(mini, is_locally_trained=False)
    message = 'needs onnxruntime.*judge="states"'
    with pytest.raises(ValueError, match=message):
        rage.sweep(hub_model, "sea", methods={"greedy": rage.Greedy()}, out=tmp_path / "out")
    with pytest.raises(ValueError, match=message):
        rage.evaluate(hub_model, ["It rains."], goals="sea")
    (tmp_path / "texts.jsonl").write_text('{"text": "It rains."}\n')
    for command in (["score", tmp_path / "texts.jsonl"], ["sweep", "--method", "greedy", "--out", tmp_path / "out"]):
        with pytest.raises(SystemExit) as exit_info:
            main([*map(str, command), "--model", "mini", "--goal", "sea", "--judge", "minilm"])
        (error_line,) = f"{capsys.readouterr().err}{exit_info.value.code}".splitlines()
        assert "--judge states" in error_line
    assert not (tmp_path / "out").exists()


@pytest.mark.hub
@pytest.mark.usefixtures("onnxruntime")
def test_embedding_judge_matches_pytorch_minilm_with_256_token_windows(tmp_path):
    transformers = pytest.importorskip("transformers")
    pipeline = transformers.pipeline("feature-extraction", "sentence-transformers/all-MiniLM-L6-v2")
    texts = [SPORT_TEXT, "Rain.", "rain " * 254, "goal " * 254, "football"]
    text_states = [np.array(pipeline(text)[0]) for text in texts]
    embeddings = [states.mean(0) / np.linalg.norm(states.mean(0)) for states in text_states]
    expected = [compute_cosine(embedding, embeddings[-1]) for embedding in (*embeddings, embeddings[2] + embeddings[3])]
    actual = rage.EmbeddingJudge()([*texts, texts[2] + texts[3]], ["football"] * 6)
    np.testing.assert_allclose(actual, expected, atol=1e-3)

    directory = shutil.copytree(download_files(MINILM, ENCODER_FILE_PATTERNS), tmp_path / "cls")
    cls_judge = rage.EmbeddingJudge(write_encoder_config(directory, pooling={"pooling_mode_cls_token": True}))
    expected = [compute_cosine(states[0], text_states[-1][0]) for states in text_states]
    np.testing.assert_allclose(cls_judge(texts, ["football"] * 5), expected, atol=1e-3)
