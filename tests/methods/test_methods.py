"""The decoding methods of `rage.methods`, compared with their published formulas."""

import ast
import itertools
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from helpers import (
    get_token_lists,
    log_softmax,
    make_keys,
    make_letter_model,
    make_random_table,
    make_table_model,
    make_tiny_decoder,
)

import rage

PROMPTS = ["DeepMind Company is", "In a shocking finding, scientists discovered a herd of"]
REFERENCES_PATH = Path(__file__).parents[2] / "experiments/benchmarks/references.py"


def generate_token_lists(lm, prompts, strategy, max_new_tokens):
    return [completion.tokens for completion in rage.complete(lm, prompts, strategy, max_new_tokens=max_new_tokens)]


def test_methods_use_only_public_api():
    for path in (Path(rage.__file__).parent / "methods").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            assert not (isinstance(node, ast.ImportFrom) and node.module.startswith("rage")), path
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "rage":
                assert node.attr in rage.__all__, path


def test_mirostat_reaches_target_surprisal():
    # Each row is a permutation of a Zipf distribution. Its surprisal is at least 1.7 bits, and 4.6 on average.
    zipf_probs = np.arange(1, 301) ** -1.3
    transitions = np.random.default_rng(0).permuted(np.tile(zipf_probs / zipf_probs.sum(), (300, 1)), axis=1)
    lm = make_letter_model(transitions, [chr(0x4E00 + token_id) for token_id in range(300)])
    completions = rage.complete(lm, [[0]] * 3, rage.Sample(rage.Mirostat([2.0, 3.0, 4.0])), max_new_tokens=500)
    mean_surprisals = [-np.mean(completion.log_probs) / np.log(2) for completion in completions]
    assert mean_surprisals == pytest.approx([2, 3, 4], abs=0.2)


@pytest.mark.parametrize("search", ["samples", "beams", "particles"])
def test_mirostat_threshold_follows_each_sequence(search):
    transitions = make_random_table(1, 12)
    surprisals = -np.log2(transitions)
    model = make_table_model(transitions)
    mirostat = rage.Mirostat(2.2, rate=0.8)
    batch = rage.pad_left([[0], [5]])
    costs = np.zeros(12)
    if search == "beams":
        generation = rage.beam_search(model, rage.Beam(6, mirostat, rage.Temperature(1.0)), *batch, 9).sequences
    elif search == "samples":
        generation = rage.generate(make_keys(2, 6), model, rage.Sample(mirostat), *batch, 9)
    else:
        costs = np.linspace(0, 9, 12)
        energy = rage.EnergySearch(rage.TokenCosts(costs), 1.0, filters=(mirostat,), shortlist=12)
        generation = rage.particle_search(make_keys(2), model, rage.Particles(6, energy), *batch, 9).sequences
        distinct_prefixes = {tuple(token_ids[:2]) for token_ids in get_token_lists(generation)[:6]}
        assert len(distinct_prefixes) < 6, "expected some particles to be resampled"

    prompt_tokens = [0] * 6 + [5] * 6
    rows = zip(prompt_tokens, get_token_lists(generation), generation.sampler_log_probs.reshape(12, 9), strict=True)
    for prompt_token, token_ids, log_probs in rows:
        threshold = 2 * 2.2
        for (previous, token), log_prob in zip(itertools.pairwise([prompt_token, *token_ids]), log_probs, strict=True):
            logits = np.log(transitions[previous]) - costs
            is_allowed = surprisals[previous] <= max(threshold, surprisals[previous].min())
            assert log_prob == pytest.approx(log_softmax(np.where(is_allowed, logits, -np.inf))[token], abs=1e-4)
            threshold -= 0.8 * (surprisals[previous, token] - 2.2)


@pytest.mark.hub
@pytest.mark.parametrize("method", ["contrastive_search", "dola", "contrastive_decoding"])
def test_method_matches_torch_reference(gpt2, method):
    pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    run_reference = runpy.run_path(REFERENCES_PATH)[f"run_{method}"]
    torch_models = [transformers.AutoModelForCausalLM.from_pretrained(gpt2.source).eval()]
    if method == "contrastive_decoding":
        amateur = rage.load("distilgpt2", "float32")
        torch_models.append(transformers.AutoModelForCausalLM.from_pretrained(amateur.source).eval())
        arguments = (0.1, 0.5)
        strategy = rage.Greedy(rage.ContrastiveDecoding(amateur.model, *arguments))
    elif method == "dola":
        arguments = ([0, 4, 8, 10], 0.1)
        strategy = rage.dola(gpt2, [0, 4, 8, 10])
    else:
        arguments = (4, 0.6)
        strategy = rage.Contrastive(*arguments)
    token_lists = generate_token_lists(gpt2, PROMPTS, strategy, 20)
    assert token_lists == [run_reference(*torch_models, gpt2.encode(prompt), 20, *arguments) for prompt in PROMPTS]
    assert token_lists != generate_token_lists(gpt2, PROMPTS, rage.Greedy(), 20)


def test_contrastive_decoding_reorders_amateur_cache_with_beams():
    expert = make_tiny_decoder()
    amateur = make_tiny_decoder(rotary=True)
    prompts = [[1, 2], [3, 4, 5]]
    strategy = rage.Beam(3, rage.ContrastiveDecoding(amateur, 0))
    beams = rage.beam_search(expert, strategy, *rage.pad_left(prompts, 3), 5).sequences
    for prompt, beam_tokens, scores in zip(prompts, beams.tokens, beams.sampler_log_probs, strict=True):
        batch = rage.pad_left([prompt + token_ids for token_ids in beam_tokens.tolist()])
        expected = rage.score(expert, *batch).log_probs[:, -5:] - rage.score(amateur, *batch).log_probs[:, -5:]
        np.testing.assert_allclose(scores, expected, atol=1e-3)


def test_beam_sample_samples_candidates_without_replacement():
    probs = np.array([0.4, 0.3, 0.15, 0.1, 0.05])
    num_samples = 3000
    batch = rage.pad_left([[0]] * num_samples, 1)
    generation = rage.generate(make_keys(num_samples), make_table_model([probs] * 5), rage.BeamSample(2), *batch, 1)
    expected_probs = np.zeros(5)
    for first, second in itertools.permutations(range(5), 2):  # The more probable of the two samples is returned.
        expected_probs[min(first, second)] += probs[first] * probs[second] / (1 - probs[first])
    counts = np.bincount(generation.tokens[:, 0], minlength=5)
    assert counts[4] == 0
    assert scipy.stats.chisquare(counts[:4], num_samples * expected_probs[:4]).pvalue > 1e-3


@pytest.mark.parametrize("rotary", [False, True])
def test_soft_prompt_of_token_embeddings_equals_token_prefix(rotary):
    decoder = make_tiny_decoder(rotary)
    prompts = [[1], [3, 4, 5]]
    soft_prompt = rage.SoftPrompt(decoder, decoder.embedding[np.array([7, 8])])
    prefixed_batch = rage.pad_left([[7, 8, *prompt] for prompt in prompts])
    generation = rage.generate(make_keys(2), soft_prompt, rage.Sample(), *rage.pad_left(prompts), 6)
    expected = rage.generate(make_keys(2), decoder, rage.Sample(), *prefixed_batch, 6)
    assert get_token_lists(generation) == get_token_lists(expected)

    _, cache = decoder.prefill(*prefixed_batch, 1)
    tokens = np.array([2, 9])
    token_output, _ = decoder.extend(tokens, cache)
    embedding_output, _ = decoder.extend(decoder.embedding[tokens], cache)
    np.testing.assert_allclose(token_output.logits, embedding_output.logits, atol=1e-5)


def test_soft_prompt_gradient_matches_finite_difference():
    decoder = make_tiny_decoder()
    batch = rage.pad_left([[1, 2, 3], [4, 5]])
    vectors, direction = np.random.default_rng(0).normal(size=(2, 3, 16)).astype(np.float32)

    def compute_log_likelihood(prompt_vectors):
        return rage.score(rage.SoftPrompt(decoder, prompt_vectors), *batch).log_probs.sum()

    offset = 1e-3 * direction
    expected = (compute_log_likelihood(vectors + offset) - compute_log_likelihood(vectors - offset)) / 2e-3
    derivative = jnp.vdot(jax.grad(compute_log_likelihood)(vectors), direction)
    assert float(derivative) == pytest.approx(float(expected), rel=0.03)


def test_contrastive_search_lookahead_is_unaffected_by_cache_growth():
    decoder = make_tiny_decoder(True, max_positions=256)
    strategy = rage.Contrastive(4, 0.9)
    lm = rage.LanguageModel(decoder, make_letter_model([[1]], "abcdefghijklmnopqrstuvw").tokenizer)
    expected = get_token_lists(rage.generate(make_keys(2), decoder, strategy, *rage.pad_left([[0, 1], [2]]), 140))
    assert generate_token_lists(lm, ["ab", "c"], strategy, 140) == expected
