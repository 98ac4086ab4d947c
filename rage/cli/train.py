"""The commands `rage fit` and `rage train`."""

import json
from pathlib import Path
from typing import Annotated, Literal

import tyro

import rage
from rage.cli.options import DeviceOptions
from rage.core.defaults import DEFAULT_FIT_STEPS, DEFAULT_FIT_TOKENS


def run_fit(
    corpus: Path | None = None,
    /,
    *,
    out: Path,
    model: str = "gpt2",
    tokens: int = DEFAULT_FIT_TOKENS,
    steps: int = DEFAULT_FIT_STEPS,
    seed: int = 0,
    devices: Annotated[DeviceOptions, tyro.conf.arg(name="")] = DeviceOptions(),
) -> None:
    """Fit a world model for a frozen decoder. Run it again to resume.

    Args:
        corpus: A text file, a .jsonl file with the field "text", or a directory of such files. The default is text
            sampled from the model.
        out: The output directory, which is then a valid --model.
        model: A short name, a Hub id or a directory.
        tokens: The number of corpus tokens to train on.
        steps: The number of batches that each predictor trains on. A lookahead predictor takes 1 to 3 passes.
        seed: The random seed.
    """
    metrics = rage.fit(corpus, devices.load_model(model), out, tokens, steps, seed)
    print(json.dumps(metrics))


def run_train(
    corpus: Path,
    /,
    *,
    out: Path,
    preset: Literal["mini", "tang"] = "mini",
    steps: int | None = None,
    seed: int = 0,
    distributed: bool = False,
) -> None:
    """Train a tokenizer, a decoder and its world model. Run it again to resume.

    Args:
        corpus: A text file, a .jsonl file with the field "text", or a directory of such files.
        out: The output directory, which is then a valid --model.
        preset: mini has 5 million parameters and a BPE tokenizer; tang has 55,000 and a character tokenizer.
        steps: The number of optimizer steps. The default is 4 epochs for mini and 40 for tang.
        seed: The random seed.
        distributed: Run on multiple hosts: a TPU pod, or a Slurm or MPI job.
    """
    DeviceOptions(distributed=distributed).initialize_distributed()
    metrics = rage.train(corpus, out, preset, steps, seed)
    print(json.dumps(metrics))
