"""A decoder's word embeddings and word activations, obtained from a few short probe texts without training."""

import math
import operator
import re
import string
import weakref
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rage.backend.buckets import bucket_length, bucket_length_coarsely
from rage.backend.mesh import to_host
from rage.constraints.specs import WORD_CHARACTER
from rage.constraints.word_checks import WordChecker
from rage.core.batch_ops import normalize_vectors
from rage.core.jit import bounded_jit
from rage.layers.linear import project
from rage.layers.whitening import compute_whitening_matrix
from rage.steering.activations import Activations, extract_activations, remove_edits
from rage.steering.targets import SteeringTarget
from rage.text.language_model import LanguageModel

STEERING_DEPTH = 0.42  # The index of the steered block, as a fraction of the number of blocks.
# The next-token logits after these texts show which tokens the decoder associates with the inserted word.
PROBE_TEMPLATES = ("{0},{0},", " The{} and the", "Topic:{}.\n\nThe", "Tags:{},")
RESIDUAL_TEMPLATE = " the{}"  # A context with no topic.
NUM_BASELINE_WORDS = 32
MAX_PROBE_BATCH_SIZE = NUM_BASELINE_WORDS * (len(PROBE_TEMPLATES) + 1)
MAX_COVARIANCE_SAMPLES = 8192
COVARIANCE_RIDGE = 0.01  # Relative to the mean variance.
RARE_LETTERS = "qxz"  # A constraint that allows all of these after a word allows an arbitrary suffix.
# In the scripts from U+0530 on, a word token need not follow a space, and may contain combining marks.
WORD_TOKEN = re.compile(r" [^\W\d_]{2,}| ?(?:[^\W\d_\0-\u052f]|[\u0530-\u1fff])+")


class WordSpace:
    """The single-token words of a model, their whitened output embeddings, and the activations of common words.

    Attributes:
        word_ids: The sorted ids [num_words] of the tokens that are complete words.
        layer: The block whose output is probed and steered.
        embedding_mean: The mean output embedding [hidden_size] of the words.
        whitening: The matrix [hidden_size, hidden_size] that whitens the centered output embeddings.
        inverse_norms: The reciprocal norm [num_words] of each word's whitened embedding.
        baseline: The mean residual [hidden_size] and mean logits [vocab_size] of common words.
        residual_scale: The mean distance of a common word's residual from the baseline: the unit of steering strength.
        word_checker: Checks goal words against constraints, with this vocabulary's separators.
        target_cache: The steering targets of recent phrases.
    """

    def __init__(self, lm: LanguageModel) -> None:
        self.decoder = remove_edits(lm.decoder)
        self.tokenizer = lm.tokenizer
        self.start_token = lm.start_token  # The BOS token, which precedes each text that is run.
        self.target_cache: dict[str, SteeringTarget] = {}
        self.layer = int(STEERING_DEPTH * self.decoder.config.num_layers)

        token_bytes = lm.tokenizer.spellings[: self.decoder.vocab_size]
        token_texts = [encoded_text.decode(errors="replace") for encoded_text in token_bytes]
        self.word_ids = _find_word_tokens(lm, token_texts)
        self.word_checker = _create_word_checker(token_texts)
        self.embedding_mean, self.whitening, self.inverse_norms = _fit_whitening(self.decoder.head, self.word_ids)

        common = self.probe_words([token_texts[token_id] for token_id in _select_baseline_words(self.word_ids)])
        self.baseline = Activations(common.residuals.mean(0), common.logits.mean(0))
        self.residual_scale = float(np.linalg.norm(common.residuals - self.baseline.residuals, axis=1).mean())

    def describes_model(self, lm: LanguageModel) -> bool:
        """Return whether `lm` has the tokenizer, config and weight arrays from which this was built."""
        is_same_model = lm.tokenizer is self.tokenizer and lm.decoder.config == self.decoder.config
        weights, other_weights = jax.tree.leaves(self.decoder.params), jax.tree.leaves(lm.decoder.params)
        return is_same_model and all(map(operator.is_, weights, other_weights))

    def probe_words(self, words: Sequence[str]) -> Activations:
        """Run each of `words`, which includes its leading space if it has one, through the decoder in short contexts.

        Returns:
            residuals: [len(words), hidden_size], the output of block `self.layer` at the last token of " the<word>".
            logits: [len(words), vocab_size], the mean next-token logits after the `PROBE_TEMPLATES`, such as
                "Tags:<word>,". They are high for tokens that are related to the word.
        """
        templates = RESIDUAL_TEMPLATE, *PROBE_TEMPLATES
        texts = [template.format(word) for word in words for template in templates]
        outputs = self._run_texts(texts, with_logits=True)
        residuals, logits = (array.reshape(len(words), len(templates), -1) for array in outputs)
        return Activations(residuals[:, 0], logits[:, 1:].mean(1))

    def compute_residuals(self, words: Sequence[str]) -> np.ndarray:
        """Return the `residuals` of `probe_words` alone."""
        return self._run_texts(list(map(RESIDUAL_TEMPLATE.format, words)), with_logits=False).residuals

    def embed_tokens(self, token_ids: np.ndarray) -> np.ndarray:
        """Return the LM-head rows at the indices `token_ids` [n], whitened and of unit norm: [n, hidden_size]."""
        # Padding to a bucketed length limits the number of compiled shapes.
        padded_ids = np.resize(token_ids, bucket_length_coarsely(len(token_ids), minimum=64)).astype(np.int32)
        embeddings = _whiten_embeddings(self.decoder.head, padded_ids, self.embedding_mean, self.whitening)
        return to_host(embeddings)[: len(token_ids)]

    def compute_similarities(self, direction: np.ndarray) -> np.ndarray:
        """Return the dot product [num_words] of `direction` [hidden_size] with each single-token word's embedding.

        The embeddings are the rows `word_ids` of the output head, centered, whitened and scaled to unit norm.
        """
        similarities = _project_words(
            self.decoder.head, self.word_ids, self.embedding_mean, self.whitening, self.inverse_norms, direction
        )
        return to_host(similarities)

    def _run_texts(self, texts: Sequence[str], with_logits: bool) -> Activations:
        """Return the decoder's outputs at the last token of each of `texts`."""
        token_lists = list(map(self._tokenize_probe, texts))
        batch_size = min(bucket_length(len(texts)), MAX_PROBE_BATCH_SIZE)
        return extract_activations(
            self.decoder, token_lists, self.layer, batch_size=batch_size, with_logits=with_logits
        )

    def _tokenize_probe(self, text: str) -> list[int]:
        """Return the BOS token, if any, and the known tokens of `text`, truncated on the left to fit the context."""
        token_ids = self.tokenizer.backend.encode(text, add_special_tokens=False).ids
        known_ids = [token_id for token_id in token_ids if token_id != self.tokenizer.unknown_token_id]
        known_ids = known_ids[1 - self.decoder.context :]
        return known_ids if self.start_token is None else [self.start_token, *known_ids]


def _find_word_tokens(lm: LanguageModel, token_texts: list[str]) -> np.ndarray:
    """Return the sorted ids of the non-special tokens whose entry in `token_texts` is a complete word.

    If the tokenizer attaches spaces to words (`merges_spaces`), these match `WORD_TOKEN`, in most scripts a space and
    two or more letters. Otherwise any alphabetic token counts.
    """
    is_word = WORD_TOKEN.fullmatch if lm.tokenizer.merges_spaces else str.isalpha
    token_ids = np.array([token_id for token_id, text in enumerate(token_texts) if is_word(text)], np.int32)
    token_ids = np.setdiff1d(token_ids, list(lm.tokenizer.special_tokens)).astype(np.int32)
    if len(token_ids) < 2:
        raise ValueError(f"{lm.name} has {len(token_ids)} tokens that are words; steering by a phrase needs 2 or more")
    return token_ids


def _select_baseline_words(word_ids: np.ndarray) -> np.ndarray:
    """Return `NUM_BASELINE_WORDS` evenly spaced ids of common words from the sorted `word_ids`.

    BPE gives frequent words low ids, so the selection is from the first fifth of `word_ids`. It skips the first 1/160,
    which are function words.
    """
    num_words = len(word_ids)
    end = max(num_words // 5, min(num_words, NUM_BASELINE_WORDS))
    common_ids = word_ids[num_words // 160 : end]
    return common_ids[np.linspace(0, len(common_ids) - 1, NUM_BASELINE_WORDS).astype(int)]


def _create_word_checker(token_texts: list[str]) -> WordChecker:
    """Return a `WordChecker`, which tests whether constraints allow a word, for the vocabulary `token_texts`.

    The constraints, such as a regex, are bound to it later, at each decode step. It gets the ids of single-character
    tokens: separators, to test whether a word may end, and `RARE_LETTERS` (q, x and z). Few real words continue with
    those, so a constraint that allows all three after a word is taken to allow any letters.
    """
    token_ids = {text: token_id for token_id, text in enumerate(token_texts) if len(text) == 1}
    separators = [character for character in f"{string.punctuation} \n" if not WORD_CHARACTER.match(character)]
    return WordChecker(
        separator_ids=tuple(token_ids[character] for character in separators if character in token_ids),
        letter_ids=tuple(token_ids[character] for character in RARE_LETTERS if character in token_ids),
    )


_WORD_SPACES = weakref.WeakKeyDictionary[LanguageModel, WordSpace]()


@jax.core.eval_context()  # Runs eagerly even under a caller's `jit`, so that the cache holds no tracers.
def get_word_space(lm: LanguageModel) -> WordSpace:
    """Return the `WordSpace` of `lm`, computed on first use and cached with `lm`."""
    if lm not in _WORD_SPACES:
        # A steered model reuses the data of any live model with the same weights.
        matching_spaces = (space for space in list(_WORD_SPACES.values()) if space.describes_model(lm))
        _WORD_SPACES[lm] = next(matching_spaces, None) or WordSpace(lm)
    return _WORD_SPACES[lm]


@bounded_jit(runs_model=False)
def _fit_whitening(lm_head: Array, word_ids: Array) -> tuple[Array, Array, Array]:
    """Fit a whitening transform to the rows `word_ids` of `lm_head` [vocab_size, hidden_size].

    Returns:
        The mean [hidden_size], the whitening matrix [hidden_size, hidden_size], and the reciprocal norm of each
        whitened row [num_words].
    """
    # The covariance is estimated on a subsample, and a ridge keeps it invertible.
    stride = math.ceil(len(word_ids) / MAX_COVARIANCE_SAMPLES)
    embeddings = lm_head[word_ids[::stride]].astype(jnp.float32)
    mean = embeddings.mean(0)
    covariance = jnp.cov(embeddings, rowvar=False)
    covariance += COVARIANCE_RIDGE * jnp.diag(covariance).mean() * jnp.eye(len(mean))
    whitening = compute_whitening_matrix(covariance)
    norms = jax.lax.map(lambda word: jnp.linalg.norm((lm_head[word] - mean) @ whitening), word_ids, batch_size=2048)
    return mean, whitening, 1 / norms


@bounded_jit(runs_model=False)
def _whiten_embeddings(lm_head: Array, token_ids: Array, mean: Array, whitening: Array) -> Array:
    """Return the rows `token_ids` of `lm_head`, centered, whitened and scaled to unit norm."""
    return normalize_vectors((lm_head[token_ids] - mean[None]) @ whitening)


@bounded_jit(runs_model=False)
def _project_words(
    lm_head: Array, word_ids: Array, mean: Array, whitening: Array, inverse_norms: Array, direction: Array
) -> Array:
    """Compute `WordSpace.compute_similarities` by whitening `direction`, so that the embeddings are never formed."""
    query = whitening @ direction
    dot_products = project(query[None].astype(lm_head.dtype), lm_head, jnp.float32)[0, word_ids]
    return (dot_products - mean @ query) * inverse_norms
