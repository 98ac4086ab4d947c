"""Steering baselines to compare with energy search. A `goal` is one phrase, or a list with one phrase per prompt.

The simplest baseline, a topic prompt, is `Hinted(sampler, goal)`.
"""

import numpy as np
from jax import Array
from jaxtyping import Float

from rage.backend.buckets import pad_left
from rage.backend.mesh import to_host
from rage.core.pytree import Node, Setting
from rage.core.types import Generation
from rage.sampling.samplers import AnySampler
from rage.search.best_of import BestOf
from rage.steering.activations import extract_activations, remove_edits
from rage.steering.costs import TokenCosts
from rage.steering.goal_states import Phrases, compute_future_goal, encode_phrases, tokenize_goal
from rage.steering.model_edits import GuidanceWrapper, ResidualEditWrapper
from rage.steering.state_costs import Direction
from rage.steering.vectors import Nudge
from rage.text.language_model import LanguageModel
from rage.text.topic_prompt import format_topic_prompt

NEUTRAL_PHRASE = "thing people time way part number place work"  # Common English words with no topic.


def guidance(lm: LanguageModel, goal: Phrases, scale: Setting, sampler: AnySampler) -> GuidanceWrapper:
    """Classifier-free guidance, conditioned on the topic prompt "Topic: <goal>."

    Args:
        lm: The model, whose tokenizer encodes the topic prompt.
        goal: A phrase, or one phrase per prompt.
        scale: The guidance scale, a scalar or [num_prompts]. The logits are u + scale * (c - u), where c and u are
            the log-probabilities with and without the topic prompt before the user's prompt.
        sampler: The strategy that selects tokens from the guided logits.

    Returns:
        A strategy that runs each sequence both with and without the topic prompt.
    """
    # "A" is a placeholder for the prompt, because line breaks are tokenized differently at the end of a text.
    prefixes = [lm.encode(format_topic_prompt(phrase) + "A")[:-1] for phrase in np.atleast_1d(goal)]
    prefix, prefix_mask = pad_left(prefixes, max(map(len, prefixes)))
    # The wrapper drops the prompt's `start_token` (BOS), which would start a new document after the topic prompt.
    return GuidanceWrapper(sampler, prefix, prefix_mask, scale, lm.start_token)


def activation_steering(
    lm: LanguageModel,
    goal: Phrases,
    strength: Setting,
    sampler: AnySampler,
    layer: int | None = None,
    neutral: str = NEUTRAL_PHRASE,
) -> ResidualEditWrapper:
    """Activation addition: add `strength` * (mean activation of `goal` - that of `neutral`) to the residual stream.

    Args:
        lm: The model to extract the activations from.
        goal: A phrase, or one phrase per prompt.
        strength: The multiplier of the steering vector, a scalar or [num_prompts].
        sampler: The strategy that selects tokens from the edited model's logits.
        layer: The block whose output is read and edited. By default, the middle block.
        neutral: Common words of the model's language, whose mean activation is subtracted.

    Returns:
        A strategy that runs `sampler` on the edited model.
    """
    decoder = remove_edits(lm.decoder)
    layer = decoder.config.num_layers // 2 if layer is None else layer

    def compute_mean_activation(phrase: str) -> np.ndarray:
        """Return the residual [hidden_size] at `layer`, averaged over the tokens of `phrase`."""
        # `context` is the maximum sequence length, of which the start (BOS) token takes one position.
        token_ids = tokenize_goal(lm, phrase)[: decoder.context - 1]
        sequence = lm.encode("") + token_ids  # The empty text encodes to the start (BOS) token.
        return extract_activations(decoder, [sequence], layer, [len(token_ids)], batch_size=1).residuals[0]

    decoder.reading(layer)  # Validates `layer`, so that its error is not attributed to `neutral`.
    try:
        neutral_activation = compute_mean_activation(neutral)
    except ValueError as error:
        raise ValueError(
            f"neutral is {neutral!r:.60}; expected common words of this model's language ({error})"
        ) from None
    vector = encode_phrases(goal, compute_mean_activation) - neutral_activation
    return ResidualEditWrapper(sampler, Nudge(vector, strength), layer)  # `Nudge` adds strength * vector.


def word_bonus(lm: LanguageModel, goal: Phrases, floor: float = 0.1) -> TokenCosts:
    """Weighted decoding by embedding similarity: cost(token) = -max(cos(token, goal) - floor, 0).

    Args:
        lm: The model whose mean-centered input embeddings are compared.
        goal: A phrase, or one phrase per prompt. Its embedding is the mean of its tokens' unit embeddings.
        floor: The cosine similarity below which a token gets no bonus.

    Returns:
        A cost for `EnergySearch`.
    """
    embeddings = to_host(lm.decoder.embedding).astype(np.float32)
    embeddings -= embeddings.mean(0)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)

    def compute_token_costs(phrase: str) -> np.ndarray:
        """Return the costs [vocab_size]: -max(cos(token embedding, mean embedding of `phrase`) - floor, 0)."""
        goal_embedding = embeddings[tokenize_goal(lm, phrase)].mean(0)
        similarities = embeddings @ goal_embedding / np.linalg.norm(goal_embedding)
        return -np.maximum(similarities - floor, 0)

    return TokenCosts(encode_phrases(goal, compute_token_costs))


def best_of(lm: LanguageModel, goal: Phrases, count: int, sampler: AnySampler) -> BestOf:
    """Best-of-N sampling, ranked by the similarity of each sample's tokens to the topic `goal`.

    Tokens are embedded by `lm.world.future.table` [vocab_size, state_size]: the token vectors of the world model, a
    small network that predicts the decoder's future hidden states.

    Args:
        lm: A model that has a world model.
        goal: A phrase, or one phrase per prompt.
        count: N, the number of samples per prompt.
        sampler: The strategy that generates the samples.

    Returns:
        A strategy that selects the sample whose mean token vector has the highest cosine with that of `goal`.
    """
    # The target is the mean of a phrase's rows in that table, stacked if `goal` is a list. `Direction` computes the
    # cosine distance to it. `_MeanFutureCost` applies that to each sample's tokens, and the lowest distance wins.
    direction = Direction(encode_phrases(goal, lambda phrase: compute_future_goal(lm, phrase)))
    return BestOf(count, sampler, _MeanFutureCost(lm.world.future.table, direction))


class _MeanFutureCost(Node):
    """The sequence cost of `best_of`."""

    table: Float[Array, "vocab_size state_size"]  # The token table of the future predictor.
    direction: Direction

    def __call__(self, samples: Generation) -> Float[Array, "num_prompts num_samples"]:
        """Return each sample's cosine distance from the phrase that is steered toward.

        `table` [vocab_size, state_size] has each token's contribution to a prediction of the decoder's future hidden
        states. The function `direction` returns the cosine distance from the phrase's mean row. A sample is the sum of
        its tokens' rows, which has the same cosine as their mean. `samples.tokens` is [num_prompts, num_samples,
        max_new_tokens], and `samples.mask` excludes padding.
        """
        token_vectors = self.table[samples.tokens] * samples.mask[..., None]
        return self.direction(token_vectors.sum(-2))
