"""A corpus sampled from the model itself, which `fit` uses by default."""

import itertools
import json
import math
import zlib
from pathlib import Path

from rage.backend.mesh import is_main_process, main_process_first
from rage.engine.api import complete
from rage.engine.completion import Completion
from rage.io.files import write_atomically
from rage.io.progress import track_progress
from rage.sampling.samplers import Sample
from rage.sampling.truncation import TopK
from rage.text.language_model import LanguageModel

SAMPLES_PER_SHARD = 64


def sample_corpus(lm: LanguageModel, num_tokens: int, sequence_length: int, seed: int, directory: Path) -> Path:
    """Write at least `num_tokens` tokens of unconditional top-50 samples from `lm` to `directory`, and return it.

    Each sample has `sequence_length` tokens, counting the start token. The corpus consists of JSON Lines shards.
    Existing shards are kept, so an interrupted call resumes.
    """
    directory.mkdir(parents=True, exist_ok=True)
    num_shards = math.ceil(num_tokens / (sequence_length * SAMPLES_PER_SHARD))
    for shard_index in track_progress(range(num_shards), "Sampling"):
        shard_path = directory / f"{shard_index:06}.jsonl"
        with main_process_first():  # All hosts check before any host writes, so they agree on the result.
            shard_exists = shard_path.exists()
        if shard_exists:
            continue
        completions = complete(
            lm,
            "",
            Sample(TopK(50)),
            max_new_tokens=sequence_length - 1,
            seed=zlib.crc32(shard_path.name.encode(), seed),
            n=SAMPLES_PER_SHARD,
            end_tokens=(),  # Sampling continues after an EOS token, so that all samples have the same length.
        )
        if is_main_process():
            _write_shard(lm, completions, shard_path)
    with main_process_first():  # The other hosts wait until the last shard has been written.
        return directory


def _write_shard(lm: LanguageModel, completions: list[Completion], path: Path) -> None:
    """Write the documents in `completions` to `path` atomically, as JSON Lines with the field "text"."""
    documents = [document for completion in completions for document in _decode_documents(lm, completion.tokens)]
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("".join(json.dumps({"text": document}) + "\n" for document in documents), "utf-8")


def _decode_documents(lm: LanguageModel, token_ids: list[int]) -> list[str]:
    """Split `token_ids` at the EOS tokens of `lm`, and decode each non-empty segment."""
    segments = itertools.groupby(token_ids, key=lambda token_id: token_id in lm.model.end_tokens)
    return [lm.tokenizer.decode(list(segment)) for is_eos, segment in segments if not is_eos]
