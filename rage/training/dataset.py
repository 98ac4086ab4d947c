"""A tokenized corpus on disk, read as fixed-length training sequences."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Int

from rage.io.files import write_atomically
from rage.text.tokenizer import Tokenizer
from rage.training.corpus import MAX_CHUNK_LENGTH, TextChunk, read_chunks

BYTES_PER_TOKEN = 4  # Token ids are stored as int32.
VALIDATION_FRACTION = 0.05
MAX_VALIDATION_TOKENS = 32_768
MAX_CHUNKS_PER_BATCH = 64


@dataclass(frozen=True)
class TokenDataset:
    """Sequences of consecutive tokens from a file. The last sequences of the file are the validation set.

    Attributes:
        path: A file of raw int32 token ids, with a separator token after each document.
        sequence_length: The number of tokens per sequence.
    """

    path: Path
    sequence_length: int

    @classmethod
    def from_corpus(
        cls, corpus: Path, tokenizer: Tokenizer, separator_id: int, path: Path, sequence_length: int
    ) -> "TokenDataset":
        """Tokenize `corpus` into the file `path`, unless that file exists, and return its dataset.

        `separator_id` follows each document. The minimum is 4 sequences: 2 for training, 1 for validation, and 1 that
        is reserved for each epoch's random offset.

        Raises:
            ValueError: If the corpus has a character that `tokenizer` cannot encode, or too few tokens.
        """
        if not path.exists():
            _write_token_file(corpus, tokenizer, separator_id, path)
        dataset = cls(path, sequence_length)
        if dataset.num_train_sequences < 2:
            raise ValueError(
                f"the corpus {corpus} is too small: it has {dataset.num_tokens} tokens; "
                f"expected at least {4 * sequence_length}"
            )
        return dataset

    @property
    def num_tokens(self) -> int:
        return self.path.stat().st_size // BYTES_PER_TOKEN

    @property
    def separator_id(self) -> int:
        """The token that follows each document, which is therefore the last token of the file."""
        return int(self._read_sequence(self.num_tokens - 1)[0])

    @property
    def num_validation_sequences(self) -> int:
        """The number of sequences held out at the end of the file: a capped fraction of the tokens, and at least 1."""
        num_validation_tokens = int(min(self.num_tokens * VALIDATION_FRACTION, MAX_VALIDATION_TOKENS))
        return max(1, num_validation_tokens // self.sequence_length)

    @property
    def num_train_sequences(self) -> int:
        """The number of sequences per epoch. One sequence length is reserved for the epoch's random offset."""
        return self.num_tokens // self.sequence_length - self.num_validation_sequences - 1

    def get_validation_offsets(self) -> Int[np.ndarray, " num_validation_sequences"]:
        """Return the token offset of each validation sequence, starting with the last sequence of the file."""
        return self.num_tokens - self.sequence_length * np.arange(1, self.num_validation_sequences + 1)

    def get_train_offsets(self, seed: int, start_index: int, count: int) -> Int[np.ndarray, " count"]:
        """Return the token offsets of `count` sequences of an infinite stream that is reshuffled in each epoch.

        The stream is a function of `seed` alone, so resuming a run at `start_index` requires no data loader state.
        """
        return np.array([self._get_shuffled_offset(seed, index) for index in range(start_index, start_index + count)])

    def read_validation_sequences(self) -> Int[np.ndarray, "num_validation_sequences sequence_length"]:
        """Return the sequences at `get_validation_offsets`."""
        return np.stack(list(map(self._read_sequence, self.get_validation_offsets())))

    def read_train_sequences(self, seed: int, start_index: int, count: int) -> Int[np.ndarray, "count sequence_length"]:
        """Return the sequences at `get_train_offsets`."""
        return np.stack(list(map(self._read_sequence, self.get_train_offsets(seed, start_index, count))))

    def _get_shuffled_offset(self, seed: int, index: int) -> int:
        """Return the token offset in the file of sequence `index` of the shuffled stream.

        Each epoch has a random shift of the sequence boundaries, and a random affine permutation of the sequences.
        """
        num_sequences = self.num_train_sequences
        epoch = index // num_sequences
        rng = np.random.default_rng([seed, epoch])
        shift = int(rng.integers(self.sequence_length))
        first_index = int(rng.integers(num_sequences))
        stride = int(rng.integers(num_sequences))
        while math.gcd(stride, num_sequences) != 1:  # A coprime stride visits each sequence exactly once per epoch.
            stride += 1
        permuted_index = (first_index + stride * index) % num_sequences
        return shift + self.sequence_length * permuted_index

    def _read_sequence(self, token_offset: int) -> np.ndarray:
        """Return `sequence_length` token ids from `token_offset`, or fewer at the end of the file."""
        return np.fromfile(self.path, np.int32, self.sequence_length, offset=BYTES_PER_TOKEN * token_offset)


def split_into_batches(array: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """Split `array` along axis 0 into batches of equal size, and drop the remainder.

    An array with fewer than `batch_size` rows becomes a single batch.
    """
    batch_size = min(batch_size, len(array))
    return [array[start : start + batch_size] for start in range(0, len(array) - batch_size + 1, batch_size)]


def _write_token_file(corpus: Path, tokenizer: Tokenizer, separator_id: int, path: Path) -> None:
    """Write the token ids of `corpus` to `path` atomically, as raw int32, with `separator_id` after each document."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        for chunks in _batch_chunks(read_chunks(corpus)):
            encodings = tokenizer.backend.encode_batch_fast([chunk.text for chunk in chunks], add_special_tokens=False)
            for chunk, encoding in zip(chunks, encodings, strict=True):
                token_ids = encoding.ids
                if tokenizer.unknown_token_id in token_ids:
                    tokenizer.encode(chunk.text)  # Raises a ValueError that names the unknown character.
                if chunk.ends_document:
                    token_ids = [*token_ids, separator_id]
                file.write(np.array(token_ids, np.int32).tobytes())


def _batch_chunks(chunks: Iterator[TextChunk]) -> Iterator[list[TextChunk]]:
    """Group `chunks`, each a document or a part of a long one, into batches that the tokenizer encodes in parallel.

    To bound memory, a batch ends at `MAX_CHUNKS_PER_BATCH` chunks, or once it has more characters than two chunks of
    the maximum length. The last batch may be empty.
    """
    batch = []
    num_characters = 0
    for chunk in chunks:
        batch.append(chunk)
        num_characters += len(chunk.text) + 1  # The 1 allows for a document separator.
        if num_characters > 2 * MAX_CHUNK_LENGTH or len(batch) == MAX_CHUNKS_PER_BATCH:
            yield batch
            batch = []
            num_characters = 0
    yield batch
