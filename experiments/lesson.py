"""The figures of the lesson on sampling, from the bundled `tang` model."""

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from common import RESULTS_DIRECTORY, create_figure, log_row
from matplotlib.axes import Axes

import rage
from rage.evaluation.results import write_csv

# The path through "ill" is the lesson's, as are the first two steps through "busy"; the rest fills out the tree.
TREE = {
    "start": {"busy": 0.42, "ill": 0.35, "late": 0.23},
    "busy": {"today": 0.38, "again": 0.34, "still": 0.28},
    "ill": {"took leave": 0.62, "at home": 0.38},
    "today": {"too": 0.6, "only": 0.4},
    "took leave": {"already": 0.78, "at last": 0.22},
}
PROMPT, SAMPLE_COUNT = "白日", 50
STRATEGIES = {
    "greedy": rage.Greedy(),
    "cold, T = 0.5": rage.Sample(rage.Temperature(0.5)),
    "hot, T = 1.5": rage.Sample(rage.Temperature(1.5)),
    "top-p 0.9": rage.Sample(rage.TopP(0.9)),
}


def plot_search_tree() -> None:
    """Draw `TREE`, with the paths that greedy decoding and beam search take through it."""
    words = ["start", *(word for children in TREE.values() for word in children)]
    uniform = dict.fromkeys(words, 1 / len(words))
    transitions = np.array([[TREE.get(parent, uniform).get(word, 0) for word in words] for parent in words])
    model = rage.Uncached(lambda tokens: jnp.log(transitions)[tokens], len(words))
    prompt = [[0]], [[True]]
    greedy = rage.generate(jax.random.key(0)[None], model, rage.Greedy(), *prompt, 3)
    best_beam = jax.tree.map(lambda array: array[:, 0], rage.beam_search(model, rage.Beam(2), *prompt, 3).sequences)

    figure = create_figure(7.5, 4)
    axes = figure.subplots()
    positions = {"start": (0, 0.0)}
    for parent, children in TREE.items():
        depth, parent_y = positions[parent]
        spacing = (1, 0.36, 0.3)[depth]
        for index, (word, probability) in enumerate(children.items()):
            y = parent_y - (index - (len(children) - 1) / 2) * spacing
            positions[word] = depth + 1, y
            axes.plot([depth, depth + 1], [parent_y, y], color="0.8")
            axes.text(depth + 0.55, parent_y + 0.55 * (y - parent_y) + 0.05, f"{probability:.2f}", ha="center", size=8)
    for label, generation, style in (("greedy", greedy, "C1--"), ("beam search", best_beam, "C0-")):
        path = [positions[words[token]] for token in (0, *generation.tokens[0])]
        path_probability = np.exp(generation.log_probs.sum())
        axes.plot(*zip(*path, strict=True), style, linewidth=2.5, label=f"{label}: {path_probability:.3f}")
    for word, position in positions.items():
        axes.text(*position, word, ha="center", va="center", bbox={"facecolor": "white", "edgecolor": "0.6"})
    axes.set_axis_off()
    axes.legend(title="probability of the whole path", loc="lower right")
    figure.savefig(RESULTS_DIRECTORY / "lesson_tree.png")


def plot_tail_probability() -> None:
    """Plot the probability of having sampled a tail token by each step: exact, and estimated from 2,000 texts."""
    figure = create_figure(6, 3.4)
    axes = figure.subplots()
    steps = np.arange(1, 301)
    for tail_mass, style in ((0.04, "-"), (0.01, "--")):
        # Token 1 is the tail and also the end token, so a text's length is the step of its first tail token.
        logits = np.log([[1 - tail_mass, tail_mass]] * 2).astype(np.float32)
        model = rage.Uncached(jax.tree_util.Partial(lambda table, tokens: table[tokens], logits), 2, end_tokens=(1,))
        keys = jax.random.split(jax.random.key(0), (1, 2000))
        lengths = np.asarray(rage.generate(keys, model, rage.Sample(), [[0]], [[True]], 301).lengths[0])
        exact = 1 - (1 - tail_mass) ** steps
        step_50, step_90 = (steps[exact >= level][0] for level in (0.5, 0.9))
        (line,) = axes.plot(
            steps, exact, style, label=f"tail of {tail_mass:.0%}: half at {step_50} steps, 90% at {step_90}"
        )
        axes.plot(steps[::15], (lengths[:, None] <= steps[::15]).mean(0), ".", color=line.get_color())
    axes.set(xlabel="steps (dots: 2,000 sampled texts)", ylabel="chance of having hit the tail")
    axes.legend()
    figure.savefig(RESULTS_DIRECTORY / "lesson_tail.png")


def plot_distributions(lm: rage.LanguageModel) -> None:
    """Plot next-token distributions: at three temperatures, and under top-k and top-p after two prompts."""

    def plot_panel(axes: Axes, prompt: str, **filter_settings: float) -> None:
        logits = lm.model.prefill(*rage.pad_left([lm.encode(prompt)]), 1)[0].logits[0]
        rage.plot_distribution(
            logits, lambda token: lm.tokenizer.decode([token]) or "∎", axes, num_tokens=12, **filter_settings
        )
        log_row({"prompt": prompt, "title": axes.get_title()})

    figure = create_figure(11, 3.2)
    for axes, temperature in zip(figure.subplots(1, 3, sharey=True), (0.5, 1, 1.5), strict=True):
        plot_panel(axes, "白日依山尽，何", temperature=temperature, p=0.9)
    figure.savefig(RESULTS_DIRECTORY / "lesson_temperature.png")
    figure = create_figure(9, 3.2)
    for axes, prompt in zip(figure.subplots(1, 2), ("白日依山尽", "白日依山尽，何"), strict=True):
        plot_panel(axes, prompt, k=5, p=0.9)
    figure.savefig(RESULTS_DIRECTORY / "lesson_top_k_top_p.png")


def measure_continuations(lm: rage.LanguageModel) -> None:
    """Write each strategy's token ranks relative to the 0.9 nucleus, and plot those of its first completion."""
    figure = create_figure(12, 7)
    prompt = rage.pad_left([lm.encode(PROMPT)])
    rows = []
    for axes, (name, strategy) in zip(figure.subplots(4), STRATEGIES.items(), strict=True):
        completions = rage.complete(lm, PROMPT, strategy, max_new_tokens=70, n=SAMPLE_COUNT, end_tokens=())
        new_tokens = np.array([completion.tokens for completion in completions])
        ranks = np.array([completion.ranks for completion in completions])
        nucleus_sizes = rage.replay(
            lm.model, lambda turn: rage.nucleus_size(turn.logits, 0.9), *prompt, new_tokens, end_tokens=()
        )
        is_outside = ranks > np.asarray(nucleus_sizes)
        rage.plot_ranks(completions[0], axes, is_outside[0])
        axes.set(ylim=(0.7, 2000), title=f"{name}: {is_outside[0].sum()} from outside the nucleus (hatched)")
        row = {
            "strategy": name,
            "rank_1": (ranks == 1).mean(),
            "median_rank": np.median(ranks),
            "outside_nucleus": is_outside.sum(1).mean(),
            "texts_all_inside": (~is_outside.any(1)).mean(),
            "median_nucleus": np.median(nucleus_sizes),
            "loops": np.mean([rage.loops(completion.text) for completion in completions]),
            "text": PROMPT + completions[0].text,
        }
        rows.append(log_row(row))
    figure.savefig(RESULTS_DIRECTORY / "lesson_continuations.png")
    write_csv(RESULTS_DIRECTORY / "lesson.csv", rows)


def main() -> None:
    """Write the lesson's figures and table to results/."""
    lm = rage.load("tang")
    plot_search_tree()
    plot_tail_probability()
    plot_distributions(lm)
    measure_continuations(lm)


if __name__ == "__main__":
    tyro.cli(main)
