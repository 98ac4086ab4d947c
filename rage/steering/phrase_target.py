"""Construction of the `SteeringTarget` for a topic phrase.

The phrase is split into terms, which are words or multi-word proper names. The steering vector is the mean residual
of the terms minus that of common words. The rewarded tokens are the words most similar to the terms and to the
tokens that the decoder predicts after them.
"""

import re

import numpy as np

from rage.steering.targets import MAX_WORD_LENGTH, SteeringTarget
from rage.steering.word_space import WordSpace, get_word_space
from rage.text.language_model import LanguageModel
from rage.text.tokenizer import FUNCTION_WORDS, NON_CONTENT_WORDS, Tokenizer, split_goal_words

MAX_CACHED_TARGETS = 1000
NUM_PREDICTED_TOKENS = 20  # The tokens predicted after a term that represent its meaning.
NUM_NEIGHBORS = 32  # The most similar single-token words, which supplement the residuals of multi-token terms.
MAX_NEIGHBOR_WEIGHT = 0.75  # The neighbors' weight in the steering vector if all terms are multi-token.
NUM_REWARDED_TOKENS = 512
NUM_SATURATED_TOKENS = 16  # These all get the maximum reward, so that the phrase's own words have no advantage.
BASELINE_LOGIT_WEIGHT = 0.8  # The fraction of a token's baseline logit to subtract. At 1, rare tokens rank first.
WORD_OR_PUNCTUATION = re.compile(r'[^\s,;:!?"“”()]+|[,;:!?]')
CLITIC = re.compile(r"(?<=\w)['\u2019]\w{1,2}$")


def get_phrase_target(lm: LanguageModel, phrase: str) -> SteeringTarget:
    """Return the steering vector and token rewards for the topic `phrase`. Recent results are cached per model.

    The vector [hidden_size] is the residual-stream activation of the phrase's words minus the mean of common words,
    rescaled. The rewards are scores in [0, 1] for the ids of the most similar words, which decoding then favors.
    """
    word_space = get_word_space(lm)  # Per-model data on single-token words, which also holds this cache.
    if phrase not in word_space.target_cache:
        recent_targets = dict(list(word_space.target_cache.items())[-MAX_CACHED_TARGETS:])
        word_space.target_cache = recent_targets | {phrase: _build_phrase_target(word_space, phrase)}
    return word_space.target_cache[phrase]


def score_by_rank(
    word_space: WordSpace,
    similarities: np.ndarray,
    num_tokens: int = NUM_REWARDED_TOKENS,
    num_saturated: int = NUM_SATURATED_TOKENS,
) -> dict[int, float]:
    """Select the top-ranked words by `similarities`, and rescale their values linearly to scores in [0, 1].

    Ranks set the two ends of the scale, so that the scores are independent of the model's range of similarities.

    Args:
        word_space: Supplies `word_ids`, the ids of the tokens that are complete words.
        similarities: The similarity of each of `word_space.word_ids` to the topic or attribute to steer by.
        num_tokens: The number of single-token words to select, limited to an eighth of all. The last scores 0.
        num_saturated: The rank up to which the score is 1. It shrinks in proportion if `num_tokens` is limited.

    Returns:
        The scores by token id, for use as decoding rewards or penalties.
    """
    num_selected = max(2, min(num_tokens, len(similarities) // 8))
    indices = np.argsort(-similarities)[:num_selected]
    max_similarity = similarities[indices[len(indices) * num_saturated // num_tokens]]
    min_similarity = similarities[indices[-1]]
    scores = np.minimum((similarities[indices] - min_similarity) / max(max_similarity - min_similarity, 1e-9), 1)
    return dict(zip(word_space.word_ids[indices].tolist(), scores.tolist(), strict=True))


def _build_phrase_target(word_space: WordSpace, phrase: str) -> SteeringTarget:
    """Compute the steering vector, the token rewards and the multi-token words to complete for the topic `phrase`.

    `word_space` has the model's single-token words, their embeddings, and the steered block `layer`, at which all
    activations are read. The phrase is split into terms (words or proper names), and frequent words get low weights.

    - The vector is the weighted sum of the terms' residual-stream activations, each minus the mean activation of common
      words (`baseline`). Its norm is `residual_scale`, the mean distance of those words from the baseline.
    - The rewards go to the single-token words whose whitened output embeddings are most similar to the terms and to the
      tokens that the model predicts after them.
    - The multi-token terms that `_needs_completion` accepts are listed, so that decoding can force their later tokens.
    """
    tokenizer = word_space.tokenizer
    terms = split_terms(phrase)
    # `bare=True` adds no special tokens.
    term_token_ids = [tokenizer.encode(tokenizer.leading_space + term, bare=True) for term in terms]
    term_weights = np.array([_compute_term_weight(word_space, token_ids) for token_ids in term_token_ids])
    # The terms go inside templates, so they need a space whenever the vocabulary attaches spaces to words.
    # `leading_space` above is for the start of a text, where some tokenizers add the space themselves.
    space = " " if tokenizer.merges_spaces else ""
    activations = word_space.probe_words([space + term for term in terms])  # Residuals and next-token logits.

    term_directions = [
        _compute_term_direction(word_space, token_ids, logits)
        for token_ids, logits in zip(term_token_ids, activations.logits, strict=True)
    ]
    phrase_direction = term_weights @ np.stack(term_directions)
    similarities = word_space.compute_similarities(phrase_direction.astype(np.float32))

    vector = _normalize_vector(term_weights @ (activations.residuals - word_space.baseline.residuals))
    # The residual at a term's last subword token carries less of its meaning than that of a single-token word, so
    # the most similar single-token words are mixed in.
    is_multi_token = [len(token_ids) > 1 for token_ids in term_token_ids]
    neighbor_weight = MAX_NEIGHBOR_WEIGHT * np.average(is_multi_token, weights=term_weights)
    if neighbor_weight:
        neighbor_vector = _compute_neighbor_vector(word_space, similarities)
        vector = _normalize_vector((1 - neighbor_weight) * vector + neighbor_weight * neighbor_vector)

    words = [token_ids for token_ids in term_token_ids if _needs_completion(tokenizer, token_ids)]
    rewards = score_by_rank(word_space, similarities)  # {token id: score in [0, 1]} for the most similar words.
    return SteeringTarget.create(word_space.residual_scale * vector, rewards, {}, words)  # No token penalties.


def _needs_completion(tokenizer: Tokenizer, token_ids: list[int]) -> bool:
    """Return whether the first of a term's `token_ids` should force the others.

    It is False if that token is in `NON_CONTENT_WORDS`, or else " in" + "ning" would replace the preposition "in". The
    comparison is case-sensitive, so that the name " Be" + "ethoven" is completed.
    """
    first_piece = tokenizer.decode(token_ids[:1]).strip()
    return 1 < len(token_ids) <= MAX_WORD_LENGTH and first_piece not in NON_CONTENT_WORDS


def _compute_term_direction(word_space: WordSpace, token_ids: list[int], logits: np.ndarray) -> np.ndarray:
    """Return a direction [hidden_size] among the whitened output embeddings for the word or name `token_ids`.

    `logits` [vocab_size] are the mean next-token logits after short templates that contain the term, such as "Tags:
    sea,". `word_space.embed_tokens` returns whitened LM-head rows of unit norm. The result sums two unit vectors:

    - The normalized mean embedding of the predicted words: the single-token words (`word_space.word_ids`) whose
      `logits` most exceed a fraction of their mean logits for common words (`word_space.baseline`).
    - The term's own embedding. A multi-token term has none, so the predicted words count twice.
    """
    is_multi_token = len(token_ids) > 1
    logit_gains = (logits - BASELINE_LOGIT_WEIGHT * word_space.baseline.logits)[word_space.word_ids]
    if is_multi_token:  # Its subword tokens have unrelated meanings as separate words.
        logit_gains[np.isin(word_space.word_ids, token_ids)] = -np.inf
    predicted_tokens = word_space.word_ids[np.argsort(-logit_gains)[:NUM_PREDICTED_TOKENS]]
    predicted_direction = _normalize_vector(word_space.embed_tokens(predicted_tokens).mean(0))
    if len(token_ids) == 1:
        return predicted_direction + word_space.embed_tokens(np.array(token_ids))[0]
    return 2 * predicted_direction


def _compute_neighbor_vector(word_space: WordSpace, similarities: np.ndarray) -> np.ndarray:
    """Return a unit steering vector [hidden_size] from the `NUM_NEIGHBORS` words that are most similar to a topic.

    `similarities` has one value for each single-token word in `word_space.word_ids`. The vector is the selected words'
    mean residual-stream activation minus that of common words (`word_space.baseline`).
    """
    neighbor_ids = word_space.word_ids[np.argsort(-similarities)[:NUM_NEIGHBORS]]
    # `label` returns a token's text.
    residuals = word_space.compute_residuals([word_space.tokenizer.label(token_id) for token_id in neighbor_ids])
    return _normalize_vector(residuals.mean(0) - word_space.baseline.residuals)


def split_terms(phrase: str) -> list[str]:
    """Return the distinct words of `phrase`, without punctuation and clitics such as "'s".

    Consecutive capitalized words form one term ("New Orleans"), unless the first is a function word such as "The".
    A phrase of only punctuation is split at spaces and commas.
    """
    fallback_terms = split_goal_words(phrase)  # Raises if the phrase is empty.
    terms: list[str] = []
    can_extend_term = False
    for raw_word in WORD_OR_PUNCTUATION.findall(phrase):
        is_abbreviation = "." in raw_word.rstrip(".")  # "U.S." keeps its final period.
        word = CLITIC.sub("", raw_word if is_abbreviation else raw_word.rstrip("."))
        if can_extend_term and word[:1].isupper():
            terms[-1] += f" {word}"
        elif any(map(str.isalnum, word)) or not word.isascii():
            terms.append(word)
        can_extend_term = word == raw_word and word[0].isupper() and word.lower() not in FUNCTION_WORDS
    return list(dict.fromkeys(terms or fallback_terms))


def _normalize_vector(vector: np.ndarray) -> np.ndarray:
    """Scale `vector` to unit L2 norm. A zero vector stays zero."""
    return vector / max(np.linalg.norm(vector), 1e-20)


def _compute_term_weight(word_space: WordSpace, token_ids: list[int]) -> float:
    """Return the weight of the term `token_ids` in its phrase, which is low for frequent words: they carry no topic.

    BPE gives frequent words low ids, so a word's rank by id estimates its frequency rank. The weight rises
    logarithmically from 0.05 near rank 60 to 1 at rank 300. Multi-token terms, and all terms of a vocabulary without
    space-prefixed words, have weight 1.
    """
    if len(token_ids) > 1 or not word_space.tokenizer.merges_spaces:
        return 1.0
    rank = 1 + np.searchsorted(word_space.word_ids, token_ids[0])
    return float(np.clip(np.log(rank / 60) / np.log(5), 0.05, 1))
