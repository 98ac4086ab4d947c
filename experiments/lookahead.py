"""The held-out gain of gpt2's gated lookahead predictor beside a fixed table's, against the training tokens."""

from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import tyro
from common import RESULTS_DIRECTORY, RUNS_DIRECTORY, create_figure

import rage
from rage.evaluation.results import write_csv
from rage.models.model_directory import BUNDLED_MODELS_DIRECTORY, read_model_manifest

TABLE_DIRECTORY = RUNS_DIRECTORY / "table"


class FixedTable(nn.Module):
    """The default network without its gate, so that a token's score depends on the goal alone."""

    @nn.compact
    def __call__(self, states: jax.Array, goals: jax.Array) -> jax.Array:
        return nn.Dense(128, use_bias=False, kernel_init=nn.initializers.zeros)(nn.Dense(384)(goals))


def load_table_model() -> rage.LanguageModel:
    """Return gpt2 with the fixed table that `main` has fitted."""
    return rage.load(TABLE_DIRECTORY, predictor=FixedTable())


def main(corpus: Path, /) -> None:
    """Fit the table as the shipped predictor was fitted, on the same `corpus`, and write results/lookahead.*."""
    gated_manifest = read_model_manifest(BUNDLED_MODELS_DIRECTORY / "gpt2")["lookahead"]
    settings = {name: gated_manifest["settings"][name] for name in ("tokens", "steps", "seed")}
    rage.fit(corpus, rage.load("gpt2"), TABLE_DIRECTORY, predictor=FixedTable(), **settings)
    manifests = {"gated": gated_manifest, "fixed table": read_model_manifest(TABLE_DIRECTORY)}

    rows = []
    figure = create_figure(9, 3.4)
    for axes, horizon in zip(figure.subplots(1, 2), ("words", "topics"), strict=True):
        for name, manifest in manifests.items():
            curve = manifest["gain_curves"][horizon]
            rows += [{"horizon": horizon, "predictor": name, "tokens": count, "gain": gain} for count, gain in curve]
            token_counts, gains = np.transpose(curve)
            axes.plot(token_counts / 1e6, gains, "o-", markersize=3, label=name)
        axes.set(title=horizon, xlabel="training tokens, in millions", ylabel="held-out gain, nats a token")
        axes.legend(loc="lower right")
    figure.savefig(RESULTS_DIRECTORY / "lookahead.png")
    write_csv(RESULTS_DIRECTORY / "lookahead.csv", rows)


if __name__ == "__main__":
    tyro.cli(main)
