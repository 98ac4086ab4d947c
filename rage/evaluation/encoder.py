"""Runs a sentence encoder in ONNX Runtime, with the pooling that sentence-transformers would apply."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from rage.evaluation.encoder_config import (
    CONFIG_FILE_PATTERNS,
    POOLING_FUNCTIONS,
    read_encoder_config,
    reject_unsupported_features,
)

ENCODER_FILE_PATTERNS = [*CONFIG_FILE_PATTERNS, "tokenizer*.json", "onnx/model.onnx*"]
WINDOW_BATCH_SIZE = 32


class Window(NamedTuple):
    """A chunk of one text that fits the encoder's maximum length."""

    text_index: int
    token_ids: list[int]  # Including special tokens.
    num_text_tokens: int  # Excluding special tokens.


def import_onnxruntime() -> Any:
    """Import onnxruntime with its telemetry disabled. The environment variable must be set before the import."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        import onnxruntime
    except ImportError:
        raise ValueError(
            "an embedding judge needs onnxruntime, which cannot be imported (rage installs it on Python 3.14 and "
            'earlier); pass judge="states" (--judge states) or a function of texts and goals'
        ) from None
    onnxruntime.disable_telemetry_events()  # The caller may have imported it earlier.
    return onnxruntime


class SentenceEncoder:
    """Embeds texts of any length.

    Args:
        model_directory: Holds onnx/model.onnx and tokenizer.json.
        config_directory: Holds the sentence-transformers files.
        name: The judge's name, for error messages.
    """

    def __init__(self, model_directory: Path, config_directory: Path, name: str) -> None:
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Busy waiting would slow JAX.
        model_path = model_directory / "onnx/model.onnx"
        try:
            self.session = onnxruntime.InferenceSession(model_path, options, ["CPUExecutionProvider"])
            self.tokenizer = tokenizers.Tokenizer.from_file(str(model_directory / "tokenizer.json"))
        except Exception:  # The errors of these two libraries have no narrower common base class.
            raise ValueError(f"the judge {name} has no readable onnx/model.onnx and tokenizer.json") from None
        self.name = name
        self.config = read_encoder_config(config_directory, name)
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Return the unnormalized sentence embeddings of `texts`: [num_texts, embedding_size].

        Each text is split into windows that fit the encoder. Their pooled embeddings are cut to `truncate_dim`
        dimensions, scaled to unit norm, and summed with their token counts as weights.
        """
        windows = [window for index, text in enumerate(texts) for window in self._split_into_windows(index, text)]
        windows.sort(key=lambda window: window.num_text_tokens)  # Batches of similar lengths need little padding.
        embeddings: list[Any] = [0] * len(texts)
        for start in range(0, len(windows), WINDOW_BATCH_SIZE):
            batch = windows[start : start + WINDOW_BATCH_SIZE]
            batch_states = self._compute_hidden_states([window.token_ids for window in batch])
            for window, states in zip(batch, batch_states, strict=True):
                pooled = np.concatenate([POOLING_FUNCTIONS[mode](states) for mode in self.config.pooling_modes])
                pooled = pooled[: self.config.truncate_dim]
                weight = max(window.num_text_tokens, 1)
                embeddings[window.text_index] += weight * pooled / max(np.linalg.norm(pooled), 1e-20)
        return np.stack(embeddings)

    def _split_into_windows(self, text_index: int, text: str) -> list[Window]:
        """Tokenize `text` into consecutive windows of at most `config.max_length` tokens, including special tokens."""
        encoding = self.tokenizer.encode(text.lower() if self.config.lowercase else text, add_special_tokens=False)
        # `False` is `is_pair`: the input is a single sequence.
        encoding.truncate(self.config.max_length - self.tokenizer.num_special_tokens_to_add(False))
        # Pooling needs a token, so an empty text without special tokens gets the arbitrary token id 0.
        return [
            Window(text_index, self.tokenizer.post_process(chunk).ids or [0], len(chunk))
            for chunk in (encoding, *encoding.overflowing)
        ]

    def _compute_hidden_states(self, sequences: Sequence[list[int]]) -> list[np.ndarray]:
        """Return the last hidden states [sequence_length, hidden_size] of each of `sequences`, run as one batch."""
        lengths = np.array([len(sequence) for sequence in sequences])
        position_ids = np.tile(np.arange(max(lengths), dtype=np.int64), (len(sequences), 1))
        attention_mask = position_ids < lengths[:, None]
        input_ids = np.zeros_like(position_ids)
        input_ids[attention_mask] = np.concatenate(sequences)
        inputs = {
            "input_ids": input_ids,
            "attention_mask": attention_mask.astype(np.int64),
            "token_type_ids": np.zeros_like(input_ids),
            "position_ids": position_ids,
        }
        input_names = [model_input.name for model_input in self.session.get_inputs()]
        reject_unsupported_features(self.name, [f"the input {name}" for name in input_names if name not in inputs])
        batch_states = self.session.run(None, {name: inputs[name] for name in input_names})[0]
        if batch_states.ndim != 3:
            raise ValueError(
                f"the first output of the judge {self.name} has the shape {batch_states.shape}; "
                "expected [batch, sequence_length, hidden_size]"
            )
        return [states[:length] for states, length in zip(batch_states, lengths, strict=True)]
