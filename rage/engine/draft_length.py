"""Selection of the draft length for each round of speculative decoding.

The draft length maximizes the expected throughput under a latency model. It depends on acceptance counts and never on
measured time, so that repeating a call repeats the same computation.
"""

from typing import NamedTuple

import numpy as np

from rage.backend.buckets import round_up_to_power_of_two
from rage.core.profile import get_profile
from rage.decoding.drafts import SOURCE_DRAFT_MODEL, SOURCE_NONE
from rage.decoding.speculative import MAX_DRAFT_TOKENS

# Indexed by draft source: none, n-gram matches of lengths 1 to 6, a constraint, and a draft model.
PRIOR_ACCEPTANCE_RATES = np.array([0, 0.15, 0.4, 0.6, 0.7, 0.75, 0.85, 0.9, 0.8])
PRIOR_PSEUDOCOUNT = 4  # The weight of the prior, in draft tokens.
COUNT_DECAY = 0.99  # Per round, so that a source with a low acceptance rate is eventually retried.
VERIFY_OVERHEAD = 0.3  # Fixed extra latency of a verification pass, relative to one decode step.
MIN_VERIFY_TOKENS = 4  # Per pass, over all rows. A smaller pass has the same latency, and compiles another shape.


class DraftPlan(NamedTuple):
    """The draft length for one round.

    Attributes:
        throughput: The expected number of tokens per row, per latency of a decode step at batch size 1.
        num_draft_tokens: The number of draft tokens per row; 0 for a non-speculative step.
        query_length: The padded number of tokens per row in the verification pass; 0 for a non-speculative step.
    """

    throughput: float
    num_draft_tokens: int
    query_length: int


class AcceptanceTracker:
    """Estimates the acceptance rate of each draft source, and selects draft lengths from those rates.

    Attributes:
        max_draft_tokens: The upper bound of the draft length.
        num_accepted: For each source, the exponentially decayed count of accepted draft tokens.
        num_verified: For each source, the exponentially decayed count of verified draft tokens.
    """

    def __init__(self, max_draft_tokens: int) -> None:
        """Start with zero counts of accepted and verified draft tokens for each source (n-gram, constraint, model)."""
        self.max_draft_tokens = max_draft_tokens
        self.num_accepted = np.zeros(len(PRIOR_ACCEPTANCE_RATES))
        self.num_verified = np.zeros(len(PRIOR_ACCEPTANCE_RATES))

    def plan_drafts(self, sources: np.ndarray, batch_size: int, draft_cost: float = 0) -> DraftPlan:
        """Return the draft length with the highest expected throughput.

        Each source's acceptance rate is estimated from its recent counts, smoothed toward `PRIOR_ACCEPTANCE_RATES`.

        Args:
            sources: The origin of each available draft token, [num_running_rows, num_draft_tokens]: an n-gram match
                length, or the id for a constraint or a draft model.
            batch_size: The number of rows on each device, including finished ones.
            draft_cost: The latency of proposing one draft token, relative to one decode step.
        """
        smoothed_accepted = self.num_accepted + PRIOR_PSEUDOCOUNT * PRIOR_ACCEPTANCE_RATES
        acceptance_rates = smoothed_accepted / (self.num_verified + PRIOR_PSEUDOCOUNT)
        # A draft token is accepted only if all earlier ones are. Each round also yields one token of the target model.
        prefix_acceptance = acceptance_rates[sources].cumprod(1).mean(0)
        expected_tokens = 1 + np.append(0, prefix_acceptance.cumsum())
        step_latency = _estimate_pass_latency(batch_size)

        def build_plan(num_draft_tokens: int) -> DraftPlan:
            """Estimate the throughput of a round with `num_draft_tokens` draft tokens per row.

            Throughput is the expected number of generated tokens per row, divided by the latency of drafting and
            verification in units of a one-token forward pass. `draft_cost` is the latency of drafting one token, as a
            fraction of `step_latency`, an ordinary decode step. With 0 draft tokens, the round is such a step.
            """
            if num_draft_tokens == 0:
                return DraftPlan(expected_tokens[0] / step_latency, num_draft_tokens=0, query_length=0)
            # Padding limits the number of compiled shapes; passes of up to `MIN_VERIFY_TOKENS` have equal latency.
            query_length = round_up_to_power_of_two(num_draft_tokens + 1, MIN_VERIFY_TOKENS // batch_size)
            verify_latency = _estimate_pass_latency(batch_size * query_length) + VERIFY_OVERHEAD
            latency = verify_latency + num_draft_tokens * draft_cost * step_latency
            return DraftPlan(expected_tokens[num_draft_tokens] / latency, num_draft_tokens, query_length)

        return max(map(build_plan, range(len(expected_tokens))), key=lambda plan: plan.throughput)

    def plan_model_drafts(
        self, batch_size: int, draft_cost: float, max_draft_tokens: int = MAX_DRAFT_TOKENS
    ) -> DraftPlan:
        """Return the plan with the highest expected throughput for speculative decoding with a draft model.

        Args:
            batch_size: The number of rows per device.
            draft_cost: The latency of a draft model step, relative to a target model step.
            max_draft_tokens: This round's limit on the draft length. The configured `self.max_draft_tokens` also
                applies.

        Returns:
            The `throughput`, the draft length `num_draft_tokens` (0 if drafting gives no speedup), and the padded
                `query_length` of the verification pass.
        """
        # Label each draft token as the draft model's, to select its acceptance rate. All rows are equal, so one
        # suffices.
        sources = np.full((1, min(max_draft_tokens, self.max_draft_tokens)), SOURCE_DRAFT_MODEL)
        return self.plan_drafts(sources, batch_size, draft_cost)

    def update_counts(self, sources: np.ndarray, is_verified: np.ndarray, is_match: np.ndarray) -> None:
        """Decay the counts, and add the draft tokens of one round. All arrays are [batch, num_draft_tokens].

        The counts of verified and accepted tokens estimate each source's acceptance rate. They decay so that a source
        with a low rate returns to its prior and is retried.

        Args:
            sources: The id of each draft token's origin, such as a draft model. `SOURCE_NONE` marks a placeholder.
            is_verified: Whether a token was generated at its position, after a prefix of accepted draft tokens.
            is_match: Whether it equals that generated token.
        """
        num_sources = len(PRIOR_ACCEPTANCE_RATES)
        is_accepted = is_verified & is_match & (sources != SOURCE_NONE)
        self.num_verified = COUNT_DECAY * self.num_verified + np.bincount(sources[is_verified], minlength=num_sources)
        self.num_accepted = COUNT_DECAY * self.num_accepted + np.bincount(sources[is_accepted], minlength=num_sources)


def _estimate_pass_latency(token_count: int) -> float:
    """Estimate the latency of a forward pass over `token_count` tokens, relative to a pass over one token.

    A pass is memory-bound up to `MIN_VERIFY_TOKENS` tokens, and its latency grows linearly beyond that.
    """
    return get_profile().estimate_step_latency(max(token_count - MIN_VERIFY_TOKENS, 0))
