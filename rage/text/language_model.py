"""`LanguageModel`: a model with its tokenizer and its world model."""

import functools
import operator
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from rage.core.types import Model
from rage.layers.quantization import is_quantized
from rage.models.decoder import Decoder
from rage.models.lookahead import Horizon, Lookahead
from rage.models.lookahead_network import Predictor, load_lookahead
from rage.models.model_directory import LOOKAHEAD_FILE_NAME, find_bundled_world_model, restore_world_model
from rage.models.world_model import Whitener, WorldModel
from rage.text.chat import ChatText
from rage.text.tokenizer import Tokenizer


@dataclass(frozen=True, eq=False)
class LanguageModel:
    """A causal language model with its tokenizer, which is the first argument of the text API.

    `rage.load` returns one. To use a custom model, construct `LanguageModel(model, tokenizer)`.

    Attributes:
        model: Any implementation of the `Model` protocol.
        tokenizer: The tokenizer of `model`.
        name: The name in error messages and result files.
        revision: The Hub commit, or the fingerprint of local weights.
        world_directory: The directory of the world model. If None, a bundled one is used if it matches the weights.
        source: A name with which `rage.load` loads this decoder from any working directory.
        mesh: The device mesh of the weights, if there is one.
        is_locally_trained: Whether the decoder was trained by `rage train`.
        hf_configs: The config.json and generation_config.json of a transformers checkpoint, by name, for `rage.save`.
        predictor: The Flax module that the world model was fitted with, if that is not the default one.
    """

    model: Model = field(repr=False)
    tokenizer: Tokenizer = field(repr=False)
    name: str = "model"
    revision: str | None = None
    world_directory: Path | None = field(default=None, repr=False)
    source: str | None = field(default=None, repr=False)
    mesh: Mesh | None = field(default=None, repr=False)
    is_locally_trained: bool = field(default=False, repr=False)
    hf_configs: dict[str, Any] = field(default_factory=dict, repr=False)
    predictor: Predictor | None = field(default=None, repr=False)
    _lookaheads: dict[Horizon, Lookahead | None] = field(default_factory=dict, init=False, repr=False)

    @property
    def decoder(self) -> Decoder:
        """`model` as the built-in `Decoder`. Raises `ValueError` for a custom model."""
        if not isinstance(self.model, Decoder):
            model_type = type(self.model).__name__
            raise ValueError(f"lm.model has type {model_type}; expected a built-in Decoder, from rage.load")
        return self.model

    def with_params(self, params: Any) -> "LanguageModel":
        """Return this model with other weights, such as those after an optimizer step.

        Args:
            params: A pytree with the structure and shapes of `decoder.params`. If it also has the same dtypes, the
                result reuses everything that has been compiled for this model.

        Returns:
            A model without `source` and `revision`, which identify the previous weights.
        """
        expected_shapes, shapes = _get_shapes(self.decoder.params), _get_shapes(params)
        for path in expected_shapes | shapes:
            if shapes.get(path) != expected_shapes.get(path):
                raise ValueError(
                    f"params{path} has shape {shapes.get(path)}; expected {expected_shapes.get(path)}, as in "
                    "lm.decoder.params"
                )

        def place_weight(weight: Any, previous_weight: jax.Array) -> jax.Array:
            """Give `weight` the sharding of `previous_weight`, which is part of the compilation cache key."""
            return jax.device_put(weight, previous_weight.sharding if self.mesh else None)

        decoder = self.decoder.replace(params=jax.tree.map(place_weight, params, self.decoder.params))
        return replace(self, model=decoder, revision=None, source=None)

    def with_model(self, model: Model) -> "LanguageModel":
        """Return this tokenizer with `model`, which keeps the world model only if it has the same weights."""
        if model is self.model:
            return self
        weights, other_weights = (jax.tree.leaves(getattr(each, "params", None)) for each in (self.model, model))
        if len(weights) != len(other_weights) or any(map(operator.is_not, weights, other_weights)):
            return LanguageModel(model, self.tokenizer, self.name)
        lm = replace(self, model=model)
        vars(lm)["_lookaheads"] = self._lookaheads
        return lm

    @property
    def dtype(self) -> str | None:
        """The name of the weights' dtype, or None for a custom model."""
        if not isinstance(self.model, Decoder):
            return None
        return "int8" if is_quantized(self.model.params["embedding"]) else str(self.model.compute_dtype)

    @functools.cached_property
    def _world_model_directory(self) -> Path | None:
        if not isinstance(self.model, Decoder):
            return None
        return self.world_directory or find_bundled_world_model(self.model)

    @property
    def has_world_model(self) -> bool:
        """Whether these weights have a fitted or bundled world model."""
        return self._world_model_directory is not None

    @functools.cached_property
    @jax.core.eval_context()  # The first access may be inside a caller's `jit`, whose tracers must not be cached.
    def world(self) -> WorldModel:
        """The world model's state predictors, which load on first access. Raises `ValueError` if there are none."""
        if self._world_model_directory is None:
            raise self._create_missing_error("world model")
        record = restore_world_model(self._world_model_directory)
        return WorldModel.create(Whitener.from_record(record["frame"]), record["predictors"], self.decoder.embedding)

    @jax.core.eval_context()
    def find_lookahead(self, horizon: Horizon) -> Lookahead | None:
        """Return the world model's lookahead predictor for `horizon`, "words" or "topics", or None without one."""
        if not isinstance(self.model, Decoder) or self.model.latent_layers != ():  # It reads the final hidden state.
            return None
        if horizon not in self._lookaheads:
            directory, lookahead = self._world_model_directory, None
            if directory and (directory / LOOKAHEAD_FILE_NAME).exists():
                lookahead = load_lookahead(directory, horizon, self.predictor, self.decoder.head)
            self._lookaheads[horizon] = lookahead
        return self._lookaheads[horizon]

    def get_lookahead(self, horizon: Horizon) -> Lookahead:
        """Return the result of `find_lookahead`, or raise `ValueError` if it is None."""
        if lookahead := self.find_lookahead(horizon):
            return lookahead
        raise self._create_missing_error("lookahead predictor")

    def _create_missing_error(self, component: str) -> ValueError:
        if not isinstance(self.model, Decoder):
            return ValueError(f"a custom model has no {component}; use rage.EnergySearch with a Predicted or Real cost")
        command = f"rage fit --model {shlex.quote(self.name)} --out DIR"
        return ValueError(f"{self.name} has no {component}; run `{command}`, then use DIR as the model")

    @property
    def start_token(self) -> int | None:
        """The id of the document separator: the tokenizer's start token, or else the model's first EOS token."""
        if self.tokenizer.start_token is not None:
            return self.tokenizer.start_token
        return next(iter(self.model.end_tokens), None)

    def encode(self, text: str) -> list[int]:
        """Tokenize `text` as a prefix to be continued.

        Returns:
            The ids from `Tokenizer.encode`, or `[start_token]` if there are none, since the model needs an input.
        """
        if token_ids := self.tokenizer.encode(text):
            return token_ids
        if self.start_token is None:
            raise ValueError(f"{self.name} has no BOS or EOS token, so it requires a prompt that is not empty")
        return [self.start_token]

    def needs_healing(self, prompt: str) -> bool:
        """Return whether token healing applies: `prompt` ends with a space that belongs to the next token.

        That space is removed before tokenization, and the first new token must start with one. This applies only if the
        vocabulary has tokens such as " the", and never to the output of a chat template, a `ChatText`.
        """
        return prompt.endswith(" ") and not isinstance(prompt, ChatText) and self.tokenizer.merges_spaces

    def encode_prompt(self, prompt: str) -> list[int]:
        """Tokenize `prompt` for generation.

        Returns:
            The token ids to prefill. Under token healing they omit the prompt's trailing space, which the first new
            token must then start with.

        Raises:
            ValueError: If a token has no embedding, or if the context has no capacity for a new token.
        """
        context_length = self.model.context  # The maximum sequence length, in tokens.
        if self.tokenizer.exceeds_length(prompt, context_length):
            raise ValueError(f"a prompt of {len(prompt)} characters exceeds the context of {context_length} tokens")
        token_ids = self.encode(prompt[:-1] if self.needs_healing(prompt) else prompt)
        if max(token_ids) >= self.model.vocab_size:
            raise ValueError(f"{self.name} has no embedding for {self.tokenizer.label(max(token_ids))}")
        self.validate_prompt_length(token_ids)
        return token_ids

    def validate_prompt_length(self, token_ids: list[int]) -> None:
        """Raise ValueError unless the context has room for a new token after `token_ids`."""
        context_length = self.model.context
        if len(token_ids) >= context_length:
            raise ValueError(
                f"a prompt of {len(token_ids)} tokens is too long for the context of {context_length}; "
                f"expected at most {context_length - 1} tokens"
            )


def _get_shapes(params: Any) -> dict[str, tuple[int, ...]]:
    """Return the shape of each array in the pytree `params`, by key path."""
    return {jax.tree_util.keystr(path): jnp.shape(weight) for path, weight in jax.tree.leaves_with_path(params)}
