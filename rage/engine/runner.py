"""The model runner: it compiles a model's prefill and decode step, and allocates its cache."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from rage.backend.mesh import shard_batch
from rage.backend.staging import compile_in_stages
from rage.core.jit import use_full_precision
from rage.core.pytree import is_concrete, map_nodes, static
from rage.core.types import Cache, Model, Step
from rage.decoding.step import run_decode_step
from rage.engine.prefill import PackedPrefiller
from rage.models.decoder import Decoder
from rage.models.decoder_base import find_decoders, is_builtin_decoder
from rage.models.decoder_cache import KVCache
from rage.models.memory import run_prefill

# The engine's form of `run_decode_step`, which updates the cache in place.
run_staged_decode_step = compile_in_stages(run_decode_step, donated_argument=3)


class ModelRunner:
    """Prefills the batches of one model, which may wrap decoders in any way.

    Args:
        mesh: The device mesh, or None on a single device.
        shares_prompts: Whether several rows will continue each prompt, so that it belongs in a shared prefix cache.
    """

    def __init__(self, mesh: Mesh | None = None, shares_prompts: bool = False) -> None:
        self._mesh = mesh
        self._shares_prompts = shares_prompts
        # One for each decoder call of a model's prefill; guidance makes two.
        self._prefillers = collections.defaultdict[int, PackedPrefiller](PackedPrefiller)

    def prefill(
        self,
        model: Model,
        tokens: np.ndarray,
        mask: np.ndarray,
        max_new_tokens: int,
        get_capacity: Callable[[np.ndarray], int] = lambda reserved_lengths: int(reserved_lengths.max()) + 1,
    ) -> tuple[Step, Cache, np.ndarray]:
        """Run `model.prefill`, with a packed prefill and a resizable cache for each decoder that it calls.

        Args:
            model: The model.
            tokens: Left-padded token ids, [num_prompts, prompt_length].
            mask: False at padding.
            max_new_tokens: The number of tokens for which `model` is asked to allocate its cache.
            get_capacity: Maps the reserved lengths to the initial capacity of a resizable cache. By default, it has
                capacity for one token.

        Returns:
            The output after each prompt, the cache, and the reserved lengths [num_prompts]: the number of tokens that
            a resizable cache must hold for each prompt besides the generated ones.
        """
        reserved_lengths = np.zeros(len(tokens), np.int32)
        if not can_pack_prefill(model):
            step, cache = run_prefill(model, *shard_batch((tokens, mask), self._mesh), max_new_tokens)
            return step, cache, reserved_lengths
        packed_caches: list[KVCache] = []

        def prefill_packed(decoder: Decoder, tokens: Array, mask: Array, steps: int) -> tuple[Step, KVCache]:
            def reserve_capacity(prompt_lengths: np.ndarray) -> int:
                # A wrapper that asks for more steps than it was given extends its decoder by more tokens.
                lengths = prompt_lengths + max(steps - max_new_tokens, 0)
                row_lengths = lengths if len(lengths) == len(reserved_lengths) else lengths.max()
                np.maximum(reserved_lengths, row_lengths, out=reserved_lengths)
                return max(get_capacity(reserved_lengths), int(lengths.max()))

            prefiller = self._prefillers[len(packed_caches)]
            host_inputs = np.asarray(tokens), np.asarray(mask, bool)
            step, cache = prefiller.prefill(decoder, *host_inputs, self._shares_prompts, reserve_capacity)
            packed_caches.append(cache)
            return step, cache

        if is_builtin_decoder(model):
            step, cache = prefill_packed(model, tokens, mask, max_new_tokens)  # type: ignore[arg-type]
            return step, cache, reserved_lengths
        hosted_model = map_nodes(lambda decoder: _HostedDecoder.wrap(decoder, prefill_packed), model, Decoder)
        with use_full_precision():
            step, cache = hosted_model.prefill(jax.device_put(tokens), jax.device_put(mask), max_new_tokens)
        return step, _copy_unowned_arrays(cache, packed_caches), reserved_lengths


def can_pack_prefill(model: Model) -> bool:
    """Return whether `model` is or contains a built-in decoder, and is on a single device."""
    return any(map(is_builtin_decoder, find_decoders(model))) and is_concrete(model)


class _HostedDecoder(Decoder):
    """A proxy for a decoder inside another model during that model's prefill, which runs outside `jit`."""

    prefill_packed: Any = static(default=None)

    @classmethod
    def wrap(cls, decoder: Decoder, prefill_packed: Callable[..., tuple[Step, KVCache]]) -> Decoder:
        return cls(**vars(decoder), prefill_packed=prefill_packed) if is_builtin_decoder(decoder) else decoder

    def prefill(self, tokens: Array, mask: Array, steps: int) -> tuple[Step, KVCache]:
        decoder = Decoder(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Decoder)})  # type: ignore[arg-type]
        if not is_concrete(decoder, tokens, mask):  # The caller has its own `jit`.
            return decoder.prefill(tokens, mask, steps)
        return self.prefill_packed(decoder, tokens, mask, steps)


def _copy_unowned_arrays(cache: Cache, packed_caches: list[KVCache]) -> Cache:
    """Copy the arrays of `cache` that may have another reference, such as a weight, since a decode step donates all."""
    owned_ids = set(map(id, jax.tree.leaves(packed_caches)))

    def take_array(array: Any) -> Array:
        if id(array) not in owned_ids:
            return jnp.array(array, copy=True)
        owned_ids.remove(id(array))
        return array

    return jax.tree.map(take_array, cache)
