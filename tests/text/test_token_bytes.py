"""Tests detokenization, stop strings, token search and token healing, for byte-level BPE and for byte fallback."""

import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers
from helpers import make_forced_sampler, make_llama_2_backend
from tokenizers import decoders

import rage
from rage.steering.goal_states import tokenize_goal

FRAGMENTS = [" fox", " in", "Q", " Q", "\n", ".", " ", "é", "中", "你好吗", "世界", "🙂", "👩‍🔬"]
NON_ASCII_FRAGMENTS = FRAGMENTS[7:]
MIN_CASE_TOKENS = 40
MAX_NEW_TOKENS = 64
EOS_TOKEN_ID = 3  # Occurs in no generated case.


def make_uniform_model(tokenizer):
    def compute_logits(tokens):
        return jnp.zeros((*tokens.shape, tokenizer.vocab_size))

    return rage.LanguageModel(rage.Uncached(compute_logits, tokenizer.vocab_size), tokenizer)


@pytest.fixture(scope="module", params=["byte-level", "byte fallback"])
def lm(request, mini):
    tokenizer = mini.tokenizer if request.param == "byte-level" else rage.Tokenizer(make_llama_2_backend())
    return make_uniform_model(tokenizer)


def encode_mid_text(lm, text):
    """Return the token ids that `text` has after other text, using only the tokenizers library."""
    prefix_ids = lm.tokenizer.backend.encode("\0", add_special_tokens=False).ids
    return lm.tokenizer.backend.encode("\0" + text, add_special_tokens=False).ids[len(prefix_ids) :]


def generate_cases(lm, count):
    """Yield `count` random cases of (prompt, continuation ids, text with special tokens, text without them)."""
    rng = np.random.default_rng(0)
    special_token = lm.tokenizer.backend.id_to_token(lm.start_token)
    for _ in range(count):
        prompt = "Say" + "".join(rng.choice(NON_ASCII_FRAGMENTS, 3))
        raw_text = ""
        token_ids = []
        while len(token_ids) < MIN_CASE_TOKENS:
            fragment = str(rng.choice([*FRAGMENTS, special_token]))
            raw_text += fragment
            token_ids += [lm.start_token] if fragment == special_token else encode_mid_text(lm, fragment)
        yield prompt, token_ids, raw_text, raw_text.replace(special_token, "")


def force_completion(lm, prompt, token_ids, **options):
    """Return the completion of `prompt` under a sampler that emits `token_ids` and then EOS."""
    sampler = make_forced_sampler(token_ids + [EOS_TOKEN_ID] * (MAX_NEW_TOKENS - len(token_ids)))
    return rage.complete(lm, prompt, sampler, max_new_tokens=MAX_NEW_TOKENS, end_tokens=[EOS_TOKEN_ID], **options)[0]


def decode_with_special_tokens(lm, token_ids):
    return b"".join(lm.tokenizer.spellings[token_id] for token_id in token_ids).decode(errors="ignore")


@pytest.mark.parametrize(
    ("decoder", "expected"),
    [
        (None, [b" a", " Ġb".encode(), b" <0xE4>"]),
        (decoders.ByteLevel(), [b"a", b" b", b"<0xE4>"]),
        (decoders.Sequence([decoders.Sequence([decoders.ByteFallback()])]), [b"a", "Ġb".encode(), b"\xe4"]),
    ],
)
def test_token_bytes_depend_on_decoder_type(decoder, expected):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "Ġb": 1, "<0xE4>": 2}, []))
    if decoder:
        backend.decoder = decoder
    assert rage.Tokenizer(backend).spellings == expected


def test_completion_text_and_pieces_match_encoded_text(lm):
    for prompt, token_ids, raw_text, text in generate_cases(lm, 30):
        completion = force_completion(lm, prompt, token_ids)
        assert completion.text == "".join(completion.pieces) == text
        assert "".join(completion.labels[:-1]) == raw_text
        assert len(completion.pieces) == len(completion.tokens) == len(token_ids) + 1


def test_truncated_completion_is_prefix_except_for_partial_character(lm):
    ends_with_partial_character = set()
    for prompt, token_ids, _, text in generate_cases(lm, 4):
        for length in range(1, len(token_ids)):
            completion = force_completion(lm, prompt, token_ids[:length])
            assert text.startswith(completion.text.removesuffix("\ufffd"))
            assert completion.text == "".join(completion.pieces)
            ends_with_partial_character.add(completion.text.endswith("\ufffd"))
    assert ends_with_partial_character == {False, True}


@pytest.mark.parametrize("stops", [[" Q"], ["\n", "界🙂"], ["吗\n", "ox", "."], ["|> in", "s> in", "🔬"]], ids=str)
def test_stop_strings_match_substring_search(lm, stops):
    special_token = lm.tokenizer.backend.id_to_token(lm.start_token)
    finish_reasons = set()
    for prompt, token_ids, raw_text, text in generate_cases(lm, 25):
        completion = force_completion(lm, prompt, token_ids, stop=stops)
        finish_reasons.add(completion.finish_reason)

        prefixes = [decode_with_special_tokens(lm, token_ids[:length]) for length in range(len(token_ids) + 1)]
        assert prefixes[-1] == raw_text
        has_stop = [any(stop in prefix for stop in stops) for prefix in prefixes]
        if not any(has_stop):
            assert (completion.text, completion.finish_reason) == (text, "eos")
            continue
        length = has_stop.index(True)
        stop_offset = min(raw_text.index(stop) for stop in stops if stop in prefixes[length])
        masked_text = raw_text.replace(special_token, "\0" * len(special_token))  # Preserves the offsets.
        expected_text = masked_text[:stop_offset].replace("\0", "")
        assert (completion.text, completion.finish_reason) == (expected_text, "stop")
        assert completion.tokens == token_ids[:length]
        assert completion.text == "".join(completion.pieces)
    assert "stop" in finish_reasons


def test_containing_matches_decoding_each_token_mid_text(lm):
    backend = lm.tokenizer.backend
    prefix_ids = encode_mid_text(lm, "Q")
    texts = [backend.decode([*prefix_ids, token_id])[1:] for token_id in range(backend.get_vocab_size())]
    for substrings in (" ", "\n0123456789", "aeiouAEIOU", ["fo", "in"]):
        expected = [
            token_id for token_id, text in enumerate(texts) if any(substring in text for substring in substrings)
        ]
        assert lm.tokenizer.containing(substrings) == expected != []
    assert lm.tokenizer.containing("ea") == lm.tokenizer.containing(["a", "e"]) != []
    with pytest.raises(ValueError, match="'York' looks like a word"):
        lm.tokenizer.containing("York")


def test_tokenize_goal_encodes_words_as_in_mid_text(lm):
    assert tokenize_goal(lm, "fox, in") == encode_mid_text(lm, " fox in")


def test_token_healing_moves_trailing_space_to_first_token(lm):
    for completion in rage.complete(lm, "Say ", n=40, max_new_tokens=2):
        expected = lm.tokenizer.backend.decode(lm.encode("Say") + completion.tokens)
        assert "Say " + completion.text == expected or "\ufffd" in completion.text
        assert lm.tokenizer.spellings[completion.tokens[0]][:1] == b" "
        # The log-probability is that of the unfiltered model.
        assert completion.log_probs[0] == pytest.approx(-np.log(lm.model.vocab_size))
    completion = force_completion(lm, "Say ", encode_mid_text(lm, " Q. Q"), stop=" Q")
    assert (completion.text, completion.finish_reason) == ("Q.", "stop")


def test_completion_of_empty_prompt_omits_sentencepiece_prefix_space():
    lm = make_uniform_model(rage.Tokenizer(make_llama_2_backend()))
    assert force_completion(lm, "", lm.tokenizer.encode("fox in", bare=True)).text == "fox in"
