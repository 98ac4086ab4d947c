"""A frozen decoder's hidden states for a corpus, cached on disk in batches, so that the decoder runs only once."""

import io
import math
from dataclasses import dataclass
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from rage.backend.concurrency import interleave_concurrently
from rage.backend.cpu_kernels import map_row_chunks
from rage.backend.mesh import shard_batch, to_host
from rage.core.jit import bounded_jit
from rage.core.profile import get_profile
from rage.core.types import Model
from rage.io.files import write_atomically
from rage.io.progress import track_progress
from rage.models.lookahead import WINDOW_LENGTH
from rage.text.language_model import LanguageModel

BATCH_SIZE = 16
MAX_FULL_CONTEXT_BATCHES = 256
NUM_FUTURE_TOKENS = 64  # The tokens after each sequence that are read with it, as a source of goals.


@dataclass(frozen=True)
class HiddenStateCache:
    """Batches of sequences from a token file, with one file of hidden states for each batch.

    The first `num_full_context_batches` run through the decoder whole. In the others, the context restarts at each
    window: a topic adds almost no information to a long context, unlike to a short prompt.

    Attributes:
        token_path: A file of raw int32 token ids.
        offsets: The index in that file of each sequence's first token, [num_batches, batch_size].
        sequence_length: The number of tokens per sequence.
        directory: Where the hidden states are stored.
    """

    token_path: Path
    offsets: Int[np.ndarray, "num_batches batch_size"]
    sequence_length: int
    directory: Path

    def __len__(self) -> int:
        return len(self.offsets)

    @property
    def num_full_context_batches(self) -> int:
        return min(math.ceil(len(self) / 2), MAX_FULL_CONTEXT_BATCHES)

    def fill(self, lm: LanguageModel, label: str) -> None:
        """Run the decoder of `lm` on each batch that has no file yet. `label` describes the progress bar."""

        def write_batch(index: int) -> int:
            if not self._get_path(index).exists():
                _save_array(self._get_path(index), self._compute_batch(lm, index))
            return index

        num_threads = 1 if lm.mesh else get_profile().num_concurrent_batches
        streams = [map(write_batch, range(start, len(self), num_threads)) for start in range(num_threads)]
        for _ in track_progress(interleave_concurrently(list(streams)), label, len(self)):
            pass

    def read_tokens(self, index: int) -> Int[np.ndarray, "batch_size length"]:
        """Return the sequences of batch `index`, each followed by the next `NUM_FUTURE_TOKENS` tokens of the file.

        The file's last token, a document separator, is repeated past its end.
        """
        token_ids = np.memmap(self.token_path, np.int32, "r")
        columns = np.arange(self.sequence_length + NUM_FUTURE_TOKENS)
        return np.asarray(token_ids.take(self.offsets[index][:, None] + columns, mode="clip"))

    def read_batch(self, index: int) -> tuple[Float[np.ndarray, "batch_size num_states hidden_size"], np.ndarray]:
        """Return the float16 hidden states of batch `index`, and its tokens, where state `i` follows token `i`.

        Both omit position 0, whose hidden state is an outlier in most decoders.
        """
        return np.load(self._get_path(index)), self.read_tokens(index)[:, 1:]

    def _compute_batch(self, lm: LanguageModel, index: int) -> np.ndarray:
        """Run the decoder on batch `index`, in segments that overlap by the one token whose state is dropped."""
        num_states = self.sequence_length - 1
        stride = num_states if index < self.num_full_context_batches else min(WINDOW_LENGTH, num_states)
        columns = np.arange(0, num_states, stride)[:, None] + np.arange(stride + 1)
        segments = self.read_tokens(index)[:, columns].reshape(-1, stride + 1)
        states = to_host(_compute_hidden_states(lm.model, shard_batch(segments, lm.mesh)))
        return states.reshape(self.offsets.shape[1], -1, states.shape[-1])[:, :num_states]

    def _get_path(self, index: int) -> Path:
        return self.directory / f"{index}.npy"


@bounded_jit()
def _compute_hidden_states(model: Model, token_ids: Int[Array, "batch sequence_length"]) -> Array:
    """Return the final hidden states from position 1 on, in float16. A CPU is fastest on a few rows at a time."""
    chunk_size = math.ceil(get_profile().prefill_chunk_size / token_ids.shape[1])
    hidden_states = map_row_chunks(lambda chunk: model.forward(chunk, chunk >= 0).latent, chunk_size, token_ids)
    return hidden_states[:, 1:].astype(jnp.float16)


def _save_array(path: Path, array: np.ndarray) -> None:
    buffer = io.BytesIO()  # When NumPy writes to a file directly, its error for a full disk omits the cause.
    np.save(buffer, array)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())
