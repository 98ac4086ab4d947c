"""The perplexity, the size and the peak memory of loading, for float32 and int8 weights."""

import concurrent.futures
import multiprocessing
import re
from pathlib import Path

import jax
import numpy as np
import psutil
import tyro
from common import RESULTS_DIRECTORY, log_row

import rage
from rage.evaluation.results import write_csv
from rage.io.files import read_texts

MODELS = {"gpt2": "openai-community/gpt2", "SmolLM2-360M": "HuggingFaceTB/SmolLM2-360M-Instruct"}
NUM_TEXTS, TEXT_LENGTH = 32, 128


def get_peak_bytes() -> int:
    """Return this process's peak resident memory. `ru_maxrss` would include that of the parent process."""
    (peak_kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(peak_kibibytes) * 1024


def measure_accuracy(hub_id: str, dtype: str, texts: list[str]) -> dict[str, float]:
    """Return the perplexity on the start of `texts`, the weights' size, and how far loading raised resident memory."""
    load = rage.load  # The import and JAX's start are not part of the load.
    jax.devices()
    initial_bytes = psutil.Process().memory_info().rss
    lm = load(hub_id, dtype)
    peak_megabytes = (get_peak_bytes() - initial_bytes) / 1e6
    token_ids = np.array([lm.encode(" ".join(text.split()[:TEXT_LENGTH]))[:TEXT_LENGTH] for text in texts])
    log_probs = []
    for batch in np.split(token_ids, len(token_ids) // 4):
        logits = lm.model.forward(batch, batch >= 0).logits[:, :-1]
        log_probs.append(np.take_along_axis(np.asarray(jax.nn.log_softmax(logits)), batch[:, 1:, None], -1))
    return {
        "perplexity": float(np.exp(-np.mean(log_probs))),
        "weight_mb": sum(array.nbytes for array in jax.tree.leaves(lm.decoder)) / 1e6,
        "load_peak_mb": peak_megabytes,
    }


def main(texts_path: Path, /) -> None:
    """Measure each model and dtype in a new process, and write results/int8_accuracy.csv.

    Args:
        texts_path: JSON Lines with a `text` field.
    """
    texts = [text for text in read_texts(texts_path, "text") if len(text.split()) >= TEXT_LENGTH]
    texts = texts[:: len(texts) // NUM_TEXTS][:NUM_TEXTS]
    rows = []
    for name, hub_id in MODELS.items():
        row = {"model": name}
        for dtype in ("float32", "int8"):
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                results = executor.submit(measure_accuracy, hub_id, dtype, texts).result()
            row |= {f"{dtype}_{key}": value for key, value in results.items()}
        rows.append(log_row(row))
    write_csv(RESULTS_DIRECTORY / "int8_accuracy.csv", rows)


if __name__ == "__main__":
    tyro.cli(main)
