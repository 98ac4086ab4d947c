"""Plots of token distributions and ranks. Hatching duplicates each color coding, so that they work in grayscale."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from matplotlib import font_manager, rcParams
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from rage.engine.completion import Completion, escape_control_characters
from rage.sampling import filters

CHINESE_FONTS = (
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "PingFang SC",
    "Heiti TC",
    "Microsoft YaHei",
    "WenQuanYi Zen Hei",
)


def get_or_create_axes(axes: Axes | None) -> Axes:
    """Return `axes`, or those of a new pyplot figure, with the top and right spines hidden."""
    if axes is None:
        import matplotlib.pyplot as plt

        axes = plt.subplots(figsize=(7.5, 4.5), layout="constrained")[1]
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def plot_distribution(
    logits: ArrayLike,
    label: Callable[[int], str] = str,
    axes: Axes | None = None,
    *,
    temperature: float = 1.0,
    k: int = 0,
    p: float = 1.0,
    num_tokens: int = 20,
) -> Axes:
    """Plot a next-token distribution as a bar chart that shows which tokens top-k and top-p each keep.

    Args:
        logits: [vocab_size].
        label: A function from a token id to its tick label.
        axes: The matplotlib axes; those of a new figure by default.
        temperature: Applied before both filters.
        k: The top-k limit; 0 disables it.
        p: The top-p mass; 1 disables it.
        num_tokens: The number of most likely tokens to plot.

    Returns:
        The axes.
    """
    axes = get_or_create_axes(axes)
    scaled_logits = filters.temperature(logits, temperature)
    token_ids = np.argsort(-np.asarray(logits), stable=True)[:num_tokens]
    probs = np.asarray(jax.nn.softmax(scaled_logits))[token_ids]
    top_k_mask = np.isfinite(np.asarray(filters.top_k(scaled_logits, np.int32(k))))
    top_p_mask = np.isfinite(np.asarray(filters.top_p(scaled_logits, p)))
    if not k or p == 1:  # With one filter disabled, a token is either kept or cut.
        top_k_mask = top_p_mask = top_k_mask & top_p_mask
    for name, mask, color, hatch in (
        ("kept", top_k_mask & top_p_mask, "C0", ""),
        ("top-k only", top_k_mask & ~top_p_mask, "C1", "////"),
        ("top-p only", ~top_k_mask & top_p_mask, "C2", "...."),
        ("cut", ~top_k_mask & ~top_p_mask, "white", ""),
    ):
        indices = np.flatnonzero(mask[token_ids])
        if indices.size:
            axes.bar(indices, probs[indices], color=color, hatch=hatch, edgecolor="0.2", linewidth=0.6, label=name)
    axes.plot(probs.cumsum(), "k.:", linewidth=0.8, label="cumulative probability")
    _set_token_ticks(axes, [label(int(token_id)) for token_id in token_ids])
    axes.set(ylabel="probability", ylim=(0, 1.05))
    title = f"T = {temperature:g}"
    if k > 0:
        title += f"; top-k keeps {top_k_mask.sum()}"
    if p < 1:
        title += f"; top-p keeps {top_p_mask.sum()}"
    axes.set_title(title, size=10)
    axes.legend(fontsize=8)
    return axes


def plot_ranks(completion: Completion, axes: Axes | None = None, marked: ArrayLike = False) -> Axes:
    """Plot the rank of each generated token, as bars on a logarithmic scale.

    Rank 1 is the model's most probable token, before any steering, logits processor or constraint.

    Args:
        completion: A generation result, with the `ranks` and display strings (`labels`) of its tokens.
        axes: The matplotlib axes; those of a new figure by default.
        marked: A boolean mask [num_tokens] of the bars to highlight.

    Returns:
        The axes.
    """
    axes = get_or_create_axes(axes)
    bars = axes.bar(range(len(completion.ranks)), completion.ranks, log=True)
    for bar in itertools.compress(bars, np.broadcast_to(marked, len(bars))):
        bar.set(facecolor="C1", hatch="////")
    _set_token_ticks(axes, completion.labels)
    axes.set(ylabel="rank", ylim=(0.7, 2 * max([10, *completion.ranks])), xlim=(-1, len(bars)))
    return axes


@functools.cache
def _find_chinese_fonts() -> list[str]:
    """Return the names in `CHINESE_FONTS` that are installed."""
    for path in font_manager.findSystemFonts():  # matplotlib's font cache misses fonts that were installed later.
        if "NotoSansCJK-Regular" in path:
            font_manager.fontManager.addfont(path)
    installed_fonts = {font.name for font in font_manager.fontManager.ttflist}
    return [name for name in CHINESE_FONTS if name in installed_fonts]


def get_text_style() -> dict[str, Any]:
    """Return matplotlib text properties for user-supplied strings: Chinese fallback fonts, and no mathtext."""
    return {"family": [*rcParams["font.family"], *_find_chinese_fonts()], "parse_math": False}


def _set_token_ticks(axes: Axes, token_texts: Sequence[str]) -> None:
    """Label the x axis with `token_texts`, making control characters and all-space tokens visible."""
    labels = [escape_control_characters(text).replace("\n", "\\n").replace("\t", "\\t") for text in token_texts]
    labels = [label.strip(" ") or "␣" * len(label) for label in labels]
    rotation = 90 if any(len(label) > 1 for label in labels) else 0
    axes.set_xticks(range(len(labels)), labels, rotation=rotation, **get_text_style())
