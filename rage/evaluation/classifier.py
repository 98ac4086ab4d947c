"""A sequence classifier as a metric. It runs in transformers, which supports all classifier architectures."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rage.io.hub import download_files

CLASSIFIER_FILE_PATTERNS = ["*.json", "*.txt", "*.model", "model*.safetensors"]
TEXT_BATCH_SIZE = 32
MAX_WINDOW_LENGTH = 512  # In tokens.


class Classifier:
    """A sequence classification model as a sweep metric: the probability of one label for each text.

    A text longer than the model's limit is split into windows, and gets their length-weighted mean. For a model with
    a single output, the metric is that raw output.

    Args:
        name: A Hub id or a model directory.
        label: The label whose probability is returned, in any letter case; the model's last label by default.
        with_prompt: Whether to classify the prompt followed by the text, instead of the text alone.
    """

    def __init__(self, name: str | Path, label: str | None = None, *, with_prompt: bool = False) -> None:
        try:
            import torch  # noqa: F401
            import transformers
        except ImportError:
            raise ValueError("a classifier needs torch and transformers: install rage's extra `classifier`") from None
        directory = Path(name) if Path(name).is_dir() else download_files(str(name), CLASSIFIER_FILE_PATTERNS)
        self.model, loading_info = transformers.AutoModelForSequenceClassification.from_pretrained(
            directory, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
        if loading_info["missing_keys"]:  # transformers initializes missing weights randomly.
            raise ValueError(
                f"{name} is not a text classifier: it lacks the weight {min(loading_info['missing_keys'])}"
            )
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        label_indices = {text.lower(): index for index, text in sorted(self.model.config.id2label.items())}
        if label is not None and label.lower() not in label_indices:
            raise ValueError(f"{name} has no label {label!r}; expected one of {', '.join(label_indices)}")
        self.label = list(label_indices)[-1] if label is None else label.lower()
        self.with_prompt = with_prompt
        self._label_index = label_indices[self.label]

    def __call__(self, records: Sequence[dict[str, Any]]) -> np.ndarray:
        """Return the label's probability for the `text` of each record: [num_records]."""
        texts = [record["prompt"] + record["text"] if self.with_prompt else record["text"] for record in records]
        batch_scores = [
            self._score_batch(texts[start : start + TEXT_BATCH_SIZE]) for start in range(0, len(texts), TEXT_BATCH_SIZE)
        ]
        return np.concatenate([np.zeros(0), *batch_scores])

    def _score_batch(self, texts: list[str]) -> np.ndarray:
        """Return the label's probability for each text, averaged over the text's windows by length: [num_texts]."""
        import torch

        windows = self.tokenizer(
            texts,
            truncation=True,
            max_length=min(self.tokenizer.model_max_length, MAX_WINDOW_LENGTH),
            return_overflowing_tokens=True,
            padding=True,
            return_tensors="pt",
        )
        text_indices = windows.pop("overflow_to_sample_mapping").numpy()
        window_lengths = windows["attention_mask"].sum(1).numpy()
        with torch.inference_mode():
            scores = self.model(**windows).logits.float()
        if scores.shape[1] > 1:
            is_multi_label = self.model.config.problem_type == "multi_label_classification"
            scores = scores.sigmoid() if is_multi_label else scores.softmax(-1)
        weighted_scores = window_lengths * scores[:, self._label_index].numpy()
        return np.bincount(text_indices, weighted_scores) / np.bincount(text_indices, window_lengths)
