"""Fitting, applying and storing steering vectors."""

import dataclasses

import gguf
import jax
import numpy as np
import pytest
import safetensors.numpy
import scipy.optimize
from helpers import log_softmax

import rage
from rage.steering.directions import LOGISTIC_RIDGE, fit_direction
from rage.steering.word_space import get_word_space
from rage.text.chat import ChatText

PROMPTS = ["白日依山尽，", "白日", "春"]
CHAT_TEMPLATE = (  # A comma is the assistant's header.
    "{% for message in messages %}{{ '，' if message.role == 'assistant' }}{{ message.content }}。{% endfor %}"
    "{{ '，' if add_generation_prompt }}"
)


def make_vector(seed, layers=(0, 1, 2), size=24):
    rng = np.random.default_rng(seed)
    return rage.SteeringVector({layer: rng.normal(0, 0.5, size) for layer in layers}, "gpt2")


def make_conversation(*contents):
    return [{"role": role, "content": text} for role, text in zip(("user", "assistant"), contents, strict=False)]


def assert_vectors_close(vector, expected, atol=1e-4):
    assert list(vector.directions) == list(expected)
    np.testing.assert_allclose(list(vector.directions.values()), list(expected.values()), rtol=0, atol=atol)


@pytest.fixture(scope="module")
def run_hooked(tang, tmp_path_factory):
    """A function that runs one unpadded sequence through tang in PyTorch, with `hook(layer, output)` on each block."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    directory = tmp_path_factory.mktemp("tang")
    rage.save(tang, directory)
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(directory).requires_grad_(False)

    def compute_logits(token_ids, hook):
        """`hook` gets a NumPy view [sequence_length, hidden_size], which it may modify in place."""
        handles = [
            block.register_forward_hook(lambda _, __, output, layer=layer: hook(layer, output[0].numpy()))
            for layer, block in enumerate(hf_model.transformer.h)
        ]
        logits = hf_model(torch.tensor([token_ids])).logits[0].numpy()
        for handle in handles:
            handle.remove()
        return logits

    return compute_logits


@pytest.mark.parametrize("read", ["last", "reply"])
def test_mean_vector_matches_forward_hooks(tang, run_hooked, read):
    def compute_mean(prompts, texts):
        residuals = []
        for prompt, text in zip(prompts, texts, strict=True):
            start = -len(text) if read == "reply" else -1  # Each character is a token.
            run_hooked(
                tang.encode(prompt + text), lambda _, output, start=start: residuals.append(output[start:].mean(0))
            )
        return np.reshape(residuals, (len(texts), 3, -1)).mean(0)

    prompts, positive, negative = PROMPTS * 7, ["黄河入海流", "山", "明月光"] * 7, ["风", "春风吹", "花落"] * 7
    expected = compute_mean(prompts, positive) - compute_mean(prompts, negative)
    vector = rage.fit_steering_vector(tang, positive, negative, prompts=prompts, read=read)
    assert_vectors_close(vector, dict(enumerate(expected)))


@pytest.mark.hub
def test_fit_reads_single_token_example_after_start_token(gpt2):
    assert len(gpt2.encode("Love")) == len(gpt2.encode("War")) == 1
    expected = rage.fit_steering_vector(gpt2, "<|endoftext|>Love", "<|endoftext|>War", layers=2).directions
    assert_vectors_close(rage.fit_steering_vector(gpt2, "Love", "War", layers=2), expected)


@pytest.mark.parametrize("positions", ["prompt", "reply", "all"])
@pytest.mark.parametrize("mode", ["add", "ablate"])
def test_generation_and_scoring_match_forward_hooks_in_mixed_batch(tang, run_hooked, mode, positions):
    vectors, strengths = [make_vector(0, [0, 1]), make_vector(1, [1]), make_vector(2, [0, 1])], [1.0, -2.0, 0.5]
    steered = rage.apply_steering_vector(tang, vectors, strengths, "all", positions, mode)
    completions = rage.complete(steered, PROMPTS, rage.Sample(), max_new_tokens=4, end_tokens=())
    prompt_ids = list(map(tang.encode, PROMPTS))
    sequences = [ids + completion.tokens for ids, completion in zip(prompt_ids, completions, strict=True)]
    scores = rage.score(steered.model, *rage.pad_left(sequences), prompt_lengths=list(map(len, prompt_ids)))
    prompt_logits = steered.model.forward(*rage.pad_left(prompt_ids)).logits[:, -1]

    for row, completion in enumerate(completions):
        last = len(prompt_ids[row]) - 1
        span = {"prompt": np.s_[: last + 1], "reply": np.s_[last:], "all": np.s_[:]}[positions]

        def steer_output(layer, output, row=row, span=span):
            if (direction := vectors[row].directions.get(layer)) is not None:
                projection = np.outer(output[span] @ direction, direction) / (direction @ direction)
                output[span] += strengths[row] * (direction if mode == "add" else -projection)

        logits = run_hooked(sequences[row], steer_output)[last:-1]
        assert abs(logits - run_hooked(sequences[row], lambda *_: None)[last:-1]).max() > 0.01
        expected = log_softmax(logits)[range(4), completion.tokens]
        np.testing.assert_allclose(prompt_logits[row], logits[0], rtol=0, atol=1e-4)
        np.testing.assert_allclose(completion.log_probs, expected, rtol=0, atol=1e-4)
        np.testing.assert_allclose(scores.log_probs[row, -4:], expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("read", ["last", "reply"])
def test_conversation_equals_its_rendered_text(tang, read):
    lm = dataclasses.replace(tang, tokenizer=rage.Tokenizer(tang.tokenizer.backend, {"chat_template": CHAT_TEMPLATE}))
    expected = rage.fit_steering_vector(lm, "山水", "风", prompts=ChatText("白日。，"), read=read, layers=1).directions
    positive, negative = make_conversation("白日", "山水"), make_conversation("白日", "风")
    for arguments, prompts in [
        ((positive, negative), None),
        (("山水", "风"), positive[:1]),
        ((positive[1:], negative[1:]), positive[:1]),
    ]:
        assert_vectors_close(rage.fit_steering_vector(lm, *arguments, prompts=prompts, read=read, layers=1), expected)
    vector = rage.fit_steering_vector(lm, "山水", "风", prompts="白日", read=read, layers=1, chat=True)
    assert_vectors_close(vector, expected)
    with pytest.raises(ValueError, match=r"negative\[0\]: read='reply' expects a final assistant message"):
        rage.fit_steering_vector(lm, positive, negative[:1], read="reply")


@pytest.mark.parametrize("num_pairs", [1, 4, 40])
def test_pca_and_logistic_directions_match_float64_references(num_pairs):
    rng = np.random.default_rng(0)
    positive, negative = rng.normal(5, np.linspace(1, 4, 12), (2, num_pairs, 12))
    positive += 2
    mean_difference = positive.mean(0) - negative.mean(0)
    features = np.concatenate([positive, negative])
    scale = np.sqrt(features.var(0).sum())

    def compute_loss(params):
        margins = (features / scale @ params[:-1] + params[-1]) * np.repeat([1, -1], num_pairs)
        return 2 * np.logaddexp(0, -margins).mean() + LOGISTIC_RIDGE * params[:-1] @ params[:-1]

    pair_centered = features - np.tile((positive + negative) / 2, (2, 1))
    axes = {
        "pca": np.linalg.eigh(np.cov(pair_centered.T)).eigenvectors[:, -1],
        "logistic": scipy.optimize.minimize(compute_loss, np.zeros(13), tol=1e-9).x[:-1],
    }
    for method, axis in axes.items():
        expected = axis * (axis @ mean_difference) / (axis @ axis)
        np.testing.assert_allclose(fit_direction(positive, negative, method), expected, atol=2e-3)


def test_steer_and_constraints_accept_per_row_steered_model(tang):
    def generate_texts(lm):
        completions = rage.complete(lm, ["白日"] * 2, rage.steer(lm, "山"), seed=[1, 1], constraints=rage.Regex(".{5}"))
        return [completion.text for completion in completions]

    steered = rage.apply_steering_vector(tang, make_vector(0), [0, 8])
    unchanged, changed = generate_texts(steered)
    assert unchanged == generate_texts(tang)[0] != changed
    assert get_word_space(steered) is get_word_space(tang)
    heads = [rage.cost_head(lm, ["山水"], ["风花"]) for lm in (tang, steered)]
    assert jax.tree.all(jax.tree.map(np.array_equal, *heads))


def test_sweep_of_steered_model_resumes_only_with_same_vector(tang, tmp_path):
    def run_sweep(strength):
        steered = rage.apply_steering_vector(tang, make_vector(0), strength)
        return rage.sweep(steered, prompts=PROMPTS, methods={"greedy": rage.Greedy()}, max_new_tokens=4, out=tmp_path)

    assert run_sweep(1).summary == run_sweep(1).summary
    with pytest.raises(ValueError, match="differ from the stored values"):
        run_sweep(2)


def test_score_is_differentiable_in_vector_and_strength(tang):
    @jax.jit
    @jax.value_and_grad
    def compute_score(arguments):
        model = rage.apply_steering_vector(tang, *arguments).model
        return rage.score(model, *rage.pad_left([tang.encode("白日依山")]), prompt_lengths=2).log_probs.sum()

    vector = make_vector(0)
    _, (vector_gradient, strength_gradient) = compute_score((vector, 1.0))
    slope = float(compute_score((vector, 1.01))[0] - compute_score((vector, 0.99))[0]) / 0.02
    assert float(strength_gradient) == pytest.approx(slope, rel=0.01)
    assert float(vector_gradient.directions[1] @ vector.directions[1]) == pytest.approx(slope, rel=0.01)


@pytest.mark.parametrize("name", ["vector.safetensors", "new/vector.gguf"])
def test_vector_file_round_trips_exactly(name, tmp_path):
    vector = make_vector(0, layers=[0, 2, 11])
    vector.save(tmp_path / name)
    loaded = rage.SteeringVector.load(tmp_path / name)
    assert loaded.model_type == "gpt2"
    assert_vectors_close(loaded, vector.directions, atol=0)


def test_gguf_has_only_tensors_that_llama_cpp_accepts(tmp_path):
    vector = make_vector(0)
    vector.save(tmp_path / "vector.gguf")
    reader = gguf.GGUFReader(tmp_path / "vector.gguf")
    assert [(tensor.name, tensor.tensor_type.name, tensor.data.tolist()) for tensor in reader.tensors] == [
        (f"direction.{layer}", "F32", vector.directions[layer].tolist()) for layer in (1, 2)
    ]
    with pytest.raises(ValueError, match="only layer 0"):
        make_vector(0, [0]).save(tmp_path / "vector.gguf")
    assert list(rage.SteeringVector.load(tmp_path / "vector.gguf").directions) == [0, 1, 2]


def test_load_rejects_other_files(tmp_path):
    make_vector(0).save(tmp_path / "vector.gguf")
    tensors = {"direction.1": np.ones(3, np.float32)}
    for content, message in [
        (b"", "neither safetensors nor GGUF"),
        ((tmp_path / "vector.gguf").read_bytes()[:-40], "truncated"),
        (b"GGUF", "truncated"),
        (safetensors.numpy.save(tensors), "lacks rage_steering_vector"),
        (safetensors.numpy.save(tensors, {"rage_steering_vector": "2"}), "format 2"),
        (safetensors.numpy.save({"direction.1": np.full(3, np.nan)}, {"rage_steering_vector": "1"}), "not nan"),
    ]:
        (tmp_path / "other").write_bytes(content)
        with pytest.raises(ValueError, match=f"cannot read the steering vector .*other: .*{message}"):
            rage.SteeringVector.load(tmp_path / "other")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vector": make_vector(0, size=8)}, "size 8; expected the model's 24"),
        ({"vector": np.ones(24)}, "expected a rage.SteeringVector"),
        ({"vector": make_vector(0, [1]), "layers": 2}, r"the vector's layers, \[1\]"),
        ({"vector": make_vector(0, [3])}, "from 0 to 2, not 3"),
        ({"layers": []}, "layers is empty"),
        ({"strength": float("nan")}, "strength must be a number"),
        ({"mode": "scale"}, "mode is 'scale'"),
        ({"positions": "last"}, "positions is 'last'"),
    ],
)
def test_apply_rejects_invalid_argument(tang, arguments, message):
    with pytest.raises(ValueError, match=message):
        rage.apply_steering_vector(tang, **{"vector": make_vector(0)} | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"positive": []}, "positive is .*expected a non-empty list"),
        ({"positive": ["山", None]}, r"positive\[1\]: got None"),
        ({"positive": ["山" * 200]}, r"positive\[0\]: the example has 20\d tokens"),
        ({"positive": ["风"]}, "same examples"),
        ({"positive": ["山", "水"], "method": "pca"}, "expects pairs"),
        ({"prompts": ["白", "日"]}, "2 prompts for 1 texts"),
        ({"method": "median"}, "method is 'median'"),
        ({"layers": 3}, "from 0 to 2, not 3"),
    ],
)
def test_fit_rejects_invalid_argument(tang, arguments, message):
    with pytest.raises(ValueError, match=message):
        rage.fit_steering_vector(tang, **{"positive": ["山"], "negative": ["风"]} | arguments)
