"""Topic prompts: steering by a "Topic: ..." line before the prompt."""

from collections.abc import Sequence

from rage.core.pytree import static
from rage.decoding.wrappers import Wrapper
from rage.text.tokenizer import split_goal_words


class Hinted(Wrapper):
    """Topic prompt: runs `strategy` with a line such as "Topic: football, goal." prepended to each prompt.

    In a conversation, the line is prepended to the last user message. Only `complete` and `stream` accept this
    wrapper, because it changes the prompt text.

    Attributes:
        strategy: Any strategy or sampler.
        goal: The topic words, as one string for all prompts or one string per prompt.
    """

    goal: str | Sequence[str] = static()

    unsupported_message = "Hinted changes the prompt text, so only complete and stream accept it"


def format_topic_prompt(goal: str) -> str:
    """Return a line such as "Topic: football, goal." for the topic words in `goal`, followed by a blank line."""
    return f"Topic: {', '.join(split_goal_words(goal))}.\n\n"


def format_topic_prompts(hinted: Hinted | None, num_prompts: int) -> list[str]:
    """Return the "Topic: ..." line for each of `num_prompts` prompts, or empty strings if `hinted` is None."""
    if hinted is None:
        return [""] * num_prompts
    goals = [hinted.goal] * num_prompts if isinstance(hinted.goal, str) else hinted.goal
    if len(goals) != num_prompts:
        raise ValueError(
            f"Hinted has {len(goals)} goals for {num_prompts} prompts; expected a string or one per prompt"
        )
    return list(map(format_topic_prompt, goals))
