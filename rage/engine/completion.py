"""The result type of `complete`, and its rendering in notebooks and terminals."""

import html
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import rich.console
import rich.text


class RankStyle(NamedTuple):
    """The display style of the tokens in one range of ranks.

    Attributes:
        max_rank: The inclusive upper bound of the range.
        label: The name of the range in a legend.
        background: The background color.
        text_decoration: A CSS underline style, which identifies the range without color.
    """

    max_rank: int
    label: str
    background: str
    text_decoration: str


RANK_STYLES = (
    RankStyle(1, "1", "#e8f1fa", "none"),
    RankStyle(8, "2-8", "#a8d0f0", "underline dotted"),
    RankStyle(128, "9-128", "#ffd27f", "underline"),
    RankStyle(2**31, "over 128", "#f79a80", "underline double"),
)
_CANDIDATES_TITLE = "Candidates at each step, as cost + gamma * -log p; * marks the one chosen"


class Candidate(NamedTuple):
    """A candidate token at one step of an energy search. Its energy is `cost + fluency`.

    Attributes:
        token: The token id.
        piece: The token's display string.
        cost: The steering cost of the token.
        fluency: The token's negative log-probability, multiplied by the weight `gamma`.
    """

    token: int
    piece: str
    cost: float
    fluency: float

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as a JSON-serializable dictionary.

        `piece` is the candidate token's display string. Decoding minimizes the sum of `cost`, the token's steering
        penalty, and `fluency`, its weighted negative log-probability.
        """
        return {"token": self.token, "piece": self.piece, "cost": self.cost, "fluency": self.fluency}


class LazyField:
    """A descriptor for a dataclass field that may hold a function without arguments, which the first access calls."""

    def __init__(self, name: str) -> None:
        """Store the `name` of the field, whose value may be a function that is called on first access."""
        self._name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """Return the field's value. If it is a function, first replace it with its result."""
        if instance is None:
            return self
        attributes = vars(instance)
        if callable(attributes[self._name]):
            attributes[self._name] = attributes[self._name]()
        return attributes[self._name]

    def __set__(self, instance: Any, value: Any) -> None:
        """Store `value`, or a function that computes it on first access, in the instance's `__dict__`."""
        vars(instance)[self._name] = value


@dataclass(frozen=True)
class Completion:
    """One generated continuation of a prompt.

    Each list has one entry per generated token, including an end-of-sequence token. In a notebook or a `rich` console,
    a completion is displayed with its tokens colored by rank.

    Attributes:
        prompt: The text of the prompt.
        text: The generated text, without the prompt, the end-of-sequence token, or a stop string and what follows it.
        tokens: The generated token ids.
        log_probs: The log-probability of each token under the unsteered model, before any logits processor.
        ranks: The rank of each token in the same distribution. The most probable token has rank 1.
        sampler_log_probs: The log-probability of each token under the distribution that it was sampled from.
        finish_reason: "eos" (an end-of-sequence token), "stop" (a stop string), "length" (`max_new_tokens`),
            "context_full" (the model's maximum sequence length), or "unfilled" (a beam slot without a sequence).
        pieces: The text delta of each token. Their concatenation is `text`.
        labels: The display string of each token. Special tokens appear by name, and stop strings are not removed.
        candidates: With `explain=True`, the candidate tokens of each step, lowest energy first; otherwise None.
        messages: The conversation that `text` replies to, or None for a plain prompt.
        top_log_probs: With `top_log_probs=k`, for each token a dictionary from the ids of the k most probable tokens
            at that step to their log-probabilities, most probable first, like `log_probs`; otherwise None.
    """

    prompt: str
    text: str
    tokens: list[int]
    log_probs: list[float]
    ranks: list[int]
    sampler_log_probs: list[float]
    finish_reason: str
    pieces: list[str] = field(repr=False)
    labels: list[str] = field(repr=False)
    candidates: list[list[Candidate]] | None = field(default=None, repr=False)
    messages: Any = field(default=None, repr=False)
    top_log_probs: list[dict[int, float]] | None = field(default=None, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return a JSON-serializable dictionary of the fields, without `pieces`, `labels` and those that are None.

        `pieces` and `labels` are per-token strings for display. `log_probs` and `ranks` (1 is the most probable) are
        under the unsteered model, and `sampler_log_probs` under the distribution that each token was sampled from.
        `candidates` holds the tokens that the sampler compared at each step, recorded with `explain=True`. `messages`
        is the chat conversation that `text` replies to.
        """
        candidates = [[candidate.to_dict() for candidate in step] for step in self.candidates or ()]
        record = {
            "prompt": self.prompt,
            "text": self.text,
            "tokens": self.tokens,
            "log_probs": self.log_probs,
            "ranks": self.ranks,
            "sampler_log_probs": self.sampler_log_probs,
            "finish_reason": self.finish_reason,
            "candidates": candidates or None,
            "messages": self.messages,
            "top_log_probs": self.top_log_probs,
        }
        return {key: value for key, value in record.items() if value is not None}

    def __getstate__(self) -> dict[str, Any]:
        """Evaluate the lazy fields, so that a pickle or a copy holds no model.

        A `LazyField` may be stored as a function that runs the model, which `getattr` calls.
        """
        return {name: getattr(self, name) for name in list(vars(self))}

    def _repr_html_(self) -> str:
        """Render the prompt, the tokens colored by rank, a legend and any candidates as HTML, for notebooks.

        `labels` are the tokens' display strings, and `ranks` their ranks by model probability. Candidates are the
        tokens that were considered at each step, recorded with `explain=True`.
        """
        text = f"<b>{html.escape(self.prompt)}</b>"
        for label, rank, log_prob in zip(self.labels, self.ranks, self.log_probs, strict=True):
            text += _render_html_token(label, rank, tooltip=f"rank {rank}, log p {log_prob:.2f}")
        legend = " ".join(_render_html_token(style.label, style.max_rank, tooltip="") for style in RANK_STYLES)
        rows = "".join(_render_html_row(cells) for cells in self._format_candidates())
        table = f"<details open><summary>{_CANDIDATES_TITLE}</summary><table>{rows}</table></details>" if rows else ""
        # The CSS classes prevent MathJax from parsing $...$ as a formula.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p style="white-space:pre-wrap;line-height:1.8">{text}</p>'
            f"<small>rank {legend} &middot; ended by {self.finish_reason}</small>{table}</div>"
        )

    def __rich__(self) -> rich.console.RenderableType:
        """Render the prompt, the tokens colored by rank, a legend and any candidates, for a `rich` console.

        `labels` are the tokens' display strings, and `ranks` their ranks by model probability. Candidates are the
        tokens that were considered at each step, recorded with `explain=True`.
        """
        prompt = (escape_control_characters(self.prompt), "bold")
        text = rich.text.Text.assemble(prompt, *map(_style_terminal_token, self.labels, self.ranks))
        legend_entries = [_style_terminal_token(f" {style.label} ", style.max_rank) for style in RANK_STYLES]
        legend = rich.text.Text.assemble("rank ", *legend_entries)
        rows = [rich.text.Text("  ".join(cell for cell, _ in cells)) for cells in self._format_candidates()]
        table = [_CANDIDATES_TITLE, *rows] if rows else []
        return rich.console.Group(text, legend, *table)  # type: ignore[arg-type]

    def _format_candidates(self) -> list[list[tuple[str, bool]]]:
        """Return one table row per step, holding each candidate's description and whether it was selected.

        `self.candidates` holds the tokens that were considered at each step. It is None without `explain=True`, and the
        table is then empty.
        """

        def format_cell(candidate: Candidate, is_selected: bool) -> tuple[str, bool]:
            """Format a candidate token as its display string, steering cost and weighted negative log-probability.

            The token that was generated is marked with `*`. `is_selected` is also returned, for styling.
            """
            marker = "*" if is_selected else ""
            return f"{marker}{candidate.piece!r} {candidate.cost:z.3f} + {candidate.fluency:.3f}", is_selected

        return [
            [format_cell(candidate, candidate.token == token) for candidate in step]
            for token, step in zip(self.tokens, self.candidates or [], strict=False)
        ]


# These fields may require another forward pass, which runs only if they are accessed.
Completion.log_probs = LazyField("log_probs")  # type: ignore[assignment, misc]
Completion.ranks = LazyField("ranks")  # type: ignore[assignment, misc]
Completion.top_log_probs = LazyField("top_log_probs")  # type: ignore[assignment, misc]


def get_rank_style(rank: int) -> RankStyle:
    """Return the display style for a token's `rank` by model probability, where 1 is the most probable."""
    return next(style for style in RANK_STYLES if rank <= style.max_rank)


def escape_control_characters(text: str) -> str:
    """Backslash-escape control characters other than tab and newline, so that a terminal does not interpret them."""
    return re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def _render_html_token(text: str, rank: int, tooltip: str) -> str:
    """Return an HTML span that shows `text` with the color and underline for `rank`, its rank by model probability."""
    style = get_rank_style(rank)
    css = f"color:#000;background:{style.background};margin-right:1px;text-decoration:{style.text_decoration}"
    return f'<span style="{css}" title="{html.escape(tooltip)}">{html.escape(text)}</span>'


def _render_html_row(cells: list[tuple[str, bool]]) -> str:
    """Return an HTML table row for `cells`, which are pairs (text, is_selected). Selected cells are bold."""
    markup = ""
    for text, is_selected in cells:
        font_weight = "bold" if is_selected else "normal"
        markup += f'<td style="text-align:left;white-space:pre;font-weight:{font_weight}">{html.escape(text)}</td>'
    return f"<tr>{markup}</tr>"


def _style_terminal_token(text: str, rank: int) -> tuple[str, str]:
    """Return the escaped `text` of a token, and the `rich` style for its `rank` by model probability.

    Ranks above 8, the two least probable ranges, are also underlined, so that they are distinguishable without color.
    """
    style = f"black on {get_rank_style(rank).background}"
    if rank > 8:
        style += " underline"
    return escape_control_characters(text), style
