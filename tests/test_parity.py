"""Parity with transformers on pretrained checkpoints."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import log_softmax, make_history

import rage

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.hub, pytest.mark.usefixtures("fixed_batch_size")]

STORY = (
    "When the ferry left the harbour at dawn, the captain told us that 3 of the 14 islands had no fresh water, "
    "and that nobody had lived there since the war."
)
PROMPTS = [" ".join(STORY.split()[last_index % 3 : last_index + 1]) for last_index in range(1, 17)]
PROMPTS += ["Hi", "def add(a, b):\n", "Café, 東京 🙂", "Thanks for reading!"]


class LoadedModels(NamedTuple):
    """The same checkpoint, loaded by rage and by transformers."""

    lm: rage.LanguageModel
    hf_model: Any
    hf_tokenizer: Any


@functools.lru_cache(maxsize=1)
def load_models(model_name):
    lm = rage.load(model_name, "float32")
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(lm.source, dtype=torch.float32).eval()
    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(lm.source, padding_side="left")
    hf_tokenizer.pad_token = hf_tokenizer.eos_token
    return LoadedModels(lm, hf_model, hf_tokenizer)


def truncate_after_end_token(token_ids, end_tokens):
    for index, token_id in enumerate(token_ids):
        if token_id in end_tokens:
            return token_ids[: index + 1]
    return token_ids


def generate_with_transformers(model_name, prompts, max_new_tokens, end_tokens=None, **options):
    """Return the generated token ids of each sequence, without sampling and without the trailing padding."""
    lm, hf_model, hf_tokenizer = load_models(model_name)
    inputs = hf_tokenizer(prompts, return_tensors="pt", padding=True)
    end_tokens = list(end_tokens or lm.model.end_tokens)
    options |= {"max_new_tokens": max_new_tokens, "eos_token_id": end_tokens, "pad_token_id": end_tokens[0]}
    output_ids = hf_model.generate(**inputs, do_sample=False, **options)
    generated_ids = output_ids[:, inputs.input_ids.shape[1] :].tolist()
    return [truncate_after_end_token(token_ids, end_tokens) for token_ids in generated_ids]


def generate_with_rage(model_name, prompts, max_new_tokens, strategy, **options):
    """Return the generated token ids of each completion."""
    completions = rage.complete(load_models(model_name).lm, prompts, strategy, max_new_tokens=max_new_tokens, **options)
    return [completion.tokens for completion in completions]


@pytest.fixture(scope="module", params=["gpt2", "smollm2"])
def model_name(request):
    return request.param


def test_logits_match_transformers(model_name):
    lm, hf_model, hf_tokenizer = load_models(model_name)
    tokens = np.array([lm.encode(STORY)])
    assert tokens[0].tolist() == hf_tokenizer(STORY).input_ids
    expected = hf_model(torch.tensor(tokens)).logits.detach()
    np.testing.assert_allclose(lm.model.forward(tokens, tokens >= 0).logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("num_beams", [1, 4])
def test_greedy_and_beam_tokens_match_transformers_batched_and_unbatched(model_name, num_beams):
    strategy = rage.Greedy() if num_beams == 1 else rage.Beam(num_beams)
    expected = generate_with_transformers(model_name, PROMPTS, 12, num_beams=num_beams)
    assert generate_with_rage(model_name, PROMPTS, 12, strategy) == expected
    unbatched = [generate_with_rage(model_name, [prompt], 12, strategy)[0] for prompt in PROMPTS[1::3]]
    assert unbatched == expected[1::3]


@pytest.mark.parametrize(("num_beams", "early_stopping"), [(2, True), (3, False), (5, "never")])
@pytest.mark.parametrize("model_name", ["gpt2", pytest.param("smollm2", marks=pytest.mark.slow)], indirect=True)
def test_beam_n_best_matches_transformers_across_length_penalties(model_name, num_beams, early_stopping):
    # With the period and the comma as end tokens, beams finish at many different lengths.
    end_tokens = [load_models(model_name).lm.encode(punctuation)[0] for punctuation in ".,"]
    prompts = PROMPTS[5:14:3]
    for length_penalty in (0.0, 1.0, 2.0):
        options = {"length_penalty": length_penalty, "early_stopping": early_stopping}
        expected = generate_with_transformers(
            model_name, prompts, 10, end_tokens, num_beams=num_beams, num_return_sequences=num_beams, **options
        )
        strategy = rage.Beam(num_beams, **options)
        assert generate_with_rage(model_name, prompts, 10, strategy, n=num_beams, end_tokens=end_tokens) == expected


@pytest.mark.parametrize("num_beams", [1, 3])
def test_penalties_and_stop_strings_match_transformers(model_name, num_beams):
    filters = rage.RepetitionPenalty(1.3), rage.NoRepeatNgram(2), rage.MinNewTokens(4)
    strategy = rage.Greedy(*filters) if num_beams == 1 else rage.Beam(num_beams, *filters)
    options = {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "min_new_tokens": 4, "num_beams": num_beams}
    options |= {"stop_strings": [". "], "tokenizer": load_models(model_name).hf_tokenizer}
    (expected,) = generate_with_transformers(model_name, PROMPTS[6:7], 20, **options)
    assert generate_with_rage(model_name, PROMPTS[6:7], 20, strategy, stop=". ") == [expected]


def test_chat_completion_matches_transformers():
    lm, _, hf_tokenizer = load_models("smollm2-instruct")
    question = "What is the capital of France?"
    messages = [{"role": "user", "content": question}]
    prompt = hf_tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    (completion,) = rage.complete(lm, question, rage.Greedy(), chat=True, max_new_tokens=12)
    assert lm.tokenizer.chat(question) == prompt
    assert [completion.tokens] == generate_with_transformers("smollm2-instruct", [prompt], 12)
    assert "Paris" in completion.text


@pytest.fixture(scope="module")
def logits_batches(gpt2):
    """Two batches of logits: 100 rows from gpt2, and 900 Gaussian rows with different scales."""
    tokens = np.array([gpt2.encode(" ".join([STORY, *PROMPTS]))[:100]])
    rng = np.random.default_rng(0)
    synthetic_logits = rng.normal(size=(900, 2000)) * rng.uniform(0.2, 6, (900, 1))
    return np.array(gpt2.model.forward(tokens, tokens >= 0).logits[0]), synthetic_logits.astype(np.float32)


def compute_reference_mask(warper_name, value, logits):
    """Return True for each token that the transformers warper `warper_name`, with the parameter `value`, keeps."""
    warper = getattr(transformers, warper_name)(value)
    # In float64, so that the cumulative sums of the reference add no rounding error.
    return warper(None, torch.tensor(logits).double()).isfinite().numpy()


def get_parameter_tolerance(warper_name, value):
    """Return how far rounding may move a warper's parameter: 0 for a count, absolute for a mass, else relative."""
    if isinstance(value, int):
        return 0
    return 1e-5 if warper_name.startswith(("TopP", "Typical")) else value * 1e-5


def find_tied_tokens(warper_name, row_logits, token_id):
    """Return True for each token that the warper `warper_name` ranks equal to `token_id`."""
    log_probs = log_softmax(row_logits)
    if warper_name != "TypicalLogitsWarper":
        return abs(log_probs - log_probs[token_id]) <= 0
    entropy_distances = abs(log_probs - np.exp(log_probs) @ log_probs)
    return abs(entropy_distances - entropy_distances[token_id]) <= 1e-5


@pytest.mark.parametrize(
    ("filter_fn", "warper_name", "values"),
    [
        (rage.top_k, "TopKLogitsWarper", (1, 50)),
        (lambda logits, k: rage.top_k(logits, [k]), "TopKLogitsWarper", (1000,)),
        (rage.top_p, "TopPLogitsWarper", (0.3, 0.95)),
        (rage.min_p, "MinPLogitsWarper", (0.02, 0.5)),
        (rage.typical, "TypicalLogitsWarper", (0.2, 0.9)),
        (rage.epsilon, "EpsilonLogitsWarper", (3e-4, 0.1)),
        (rage.eta, "EtaLogitsWarper", (3e-4, 0.1)),
    ],
)
def test_truncation_filter_keeps_same_tokens_as_transformers(logits_batches, filter_fn, warper_name, values):
    for logits in logits_batches:
        for value in values:
            tolerance = get_parameter_tolerance(warper_name, value)
            lower_mask = compute_reference_mask(warper_name, value - tolerance, logits)
            upper_mask = compute_reference_mask(warper_name, value + tolerance, logits)
            actual_mask = np.isfinite(filter_fn(logits, value))
            for row, token_id in np.argwhere((actual_mask != lower_mask) & (actual_mask != upper_mask)):
                is_tied = find_tied_tokens(warper_name, logits[row], token_id)
                assert len(set(actual_mask[row, is_tied])) == 2, "the masks may differ only where rage breaks a tie"


@pytest.mark.parametrize(
    ("logits_filter", "create_hf_processor"),
    [
        (rage.Temperature(0.7), lambda: transformers.TemperatureLogitsWarper(0.7)),
        (rage.RepetitionPenalty(1.4), lambda: transformers.RepetitionPenaltyLogitsProcessor(1.4)),
        (rage.NoRepeatNgram(3), lambda: transformers.NoRepeatNGramLogitsProcessor(3)),
        (rage.Bias({3: 2.0, 5: -1.0}), lambda: transformers.SequenceBiasLogitsProcessor([[[3], 2.0], [[5], -1.0]])),
        (
            rage.Bias({(1, 3): 2.0, (0, 1, 3): 1.0, 3: 0.5}),
            lambda: transformers.SequenceBiasLogitsProcessor([[[1, 3], 2.0], [[0, 1, 3], 1.0], [[3], 0.5]]),
        ),
        (rage.Ban([[1, 4], [2, 2, 5], [3]]), lambda: transformers.NoBadWordsLogitsProcessor([[1, 4], [2, 2, 5], [3]])),
        (rage.Ban([1, 4]), lambda: transformers.SuppressTokensLogitsProcessor([1, 4])),
    ],
)
def test_logits_processor_matches_transformers(logits_batches, logits_filter, create_hf_processor):
    for logits in logits_batches:
        input_ids = np.random.default_rng(0).integers(0, 6, (len(logits), 30))
        expected = create_hf_processor()(torch.tensor(input_ids), torch.tensor(logits))
        actual = logits_filter(jnp.asarray(logits), make_history(input_ids.tolist()))
        np.testing.assert_allclose(actual, expected, rtol=1e-6)
