"""Computes the metrics of a sweep for texts from any source."""

from collections.abc import Sequence

from rage.evaluation.judges import Judge, resolve_judge
from rage.evaluation.likelihood import text_log_probs
from rage.evaluation.summary import Record, summarize_records
from rage.evaluation.text_metrics import compute_standard_metrics
from rage.text.chat import Messages
from rage.text.language_model import LanguageModel
from rage.text.prompt import as_list, broadcast_to_texts

# The bootstrap resamples goals separately from prompts only if their table is at most this sparse.
MAX_CELLS_PER_TEXT = 20


def evaluate(
    lm: LanguageModel,
    texts: Sequence[str],
    prompts: str | Sequence[str | Messages] | None = None,
    goals: str | Sequence[str | None] | None = None,
    judge: str | Judge | None = None,
    *,
    as_written: bool = False,
) -> Record:
    """Compute the perplexity, repetition and goal similarity of `texts`, with 95% bootstrap confidence intervals.

    A goal is the topic phrase that a text should be about, and affinity is the similarity of the text to it.

    Args:
        lm: The reference model for perplexity.
        texts: The continuations to evaluate, without their prompts.
        prompts: One prompt or conversation for all texts, or one per text.
        goals: One goal for all texts, or one per text. Texts whose goal is None do not count toward affinity.
        judge: The similarity scorer: "minilm" (sentence embeddings), "states" (hidden states of `lm`), a sentence
            encoder's Hub id or directory, or a function of texts and goals. The default is "minilm", or "states" for a
            model from `rage train`.
        as_written: Whether to concatenate prompt and text verbatim. Otherwise, if no text starts with white space, a
            space is inserted after a prompt where it makes the pair likelier.

    Returns:
        The metrics by name, such as "perplexity", "distinct_2", "loops" and "affinity". The keys `<metric>_low` and
            `<metric>_high` bound the interval.
    """
    texts = as_list(texts)
    if not any(texts):
        raise ValueError(f"texts is {texts!r:.60}, so there is no text to measure; expected a non-empty string")
    prompts = broadcast_to_texts(texts, "" if prompts is None else prompts, "prompts")
    goals = broadcast_to_texts(texts, goals, "goals")
    specified_goals = [goal for goal in goals if goal is not None]
    for goal in specified_goals:
        if not goal.strip():
            raise ValueError(f"the goal is empty: goals contains {goal!r}; expected a word or phrase, or None")
    if judge is not None and not specified_goals:
        raise ValueError(f"judge is {judge!r:.60}, but no text has a goal; a judge needs goals")
    judge = resolve_judge(lm, judge) if specified_goals else None
    log_probs = text_log_probs(lm, texts, prompts, as_written=as_written)
    records = compute_standard_metrics(texts, log_probs, goals, judge)

    # If the goals x prompts table would be too sparse, only the prompts are resampled.
    cluster_ids = _get_bootstrap_cluster_ids(prompts)
    resamples_goals = len(set(goals)) * len(set(cluster_ids)) <= MAX_CELLS_PER_TEXT * len(texts)
    return summarize_records(
        {"goal": goal if resamples_goals else None, "prompt": cluster_id} | record
        for goal, cluster_id, record in zip(goals, cluster_ids, records, strict=True)
    )


def _get_bootstrap_cluster_ids(prompts: Sequence[str | Messages]) -> list[str | int]:
    """Return a cluster id for each text's prompt. The bootstrap resamples the texts of one cluster together.

    Texts with the same prompt form a cluster. A text is alone in its cluster if its prompt is empty, or if all texts
    have the same prompt.
    """
    prompt_strings = [str(prompt) for prompt in prompts]
    if len(set(prompt_strings)) == 1:
        return list(range(len(prompts)))
    return [prompt or index for index, prompt in enumerate(prompt_strings)]
