"""A decode step's attention kernels, compared with float64 NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rage.core.profile import PROFILES, use_profile
from rage.layers import cudnn_attention
from rage.layers.attention import AttentionOptions
from rage.layers.decode_attention import CachedDecode, SharedPrefix
from rage.layers.kv_cache import LayerKV


def make_arrays(dtype, *shapes):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.normal(size=shape) / 2, dtype) for shape in shapes]


def attend_in_float64(queries, keys, values):
    """Attend from `queries` [4, dim] over `keys` and `values` [2, length, dim], with two heads per KV head."""
    queries, keys, values = (np.asarray(array, np.float64) for array in (queries, keys, values))
    weights = np.exp(np.einsum("hd,htd->ht", queries, keys.repeat(2, 0)))
    return np.einsum("ht,htd->hd", weights / weights.sum(1, keepdims=True), values.repeat(2, 0))


@pytest.mark.parametrize("num_beams", [3, 9])
def test_beams_attend_to_their_ancestors_tokens(num_beams):
    batch_size, length = 2 * num_beams, 4
    shapes = (batch_size, 4, 1, 8), (2, batch_size, 2, 1, 8), (2, batch_size, 2, 6, 8), (2, 2, 2, 3, 8)
    queries, new_kv, cache, prefix = make_arrays(jnp.float32, *shapes)
    sources = np.random.default_rng(1).integers(num_beams, size=(batch_size, 6))
    offsets = np.where(np.arange(6) < length, sources - np.arange(batch_size)[:, None] % num_beams, 0)
    metadata = CachedDecode(np.full(batch_size, length), SharedPrefix(LayerKV(*prefix), np.ones((2, 3), bool)), offsets)
    attend = jax.jit(lambda metadata: metadata.attend(queries, LayerKV(*new_kv), LayerKV(*cache), AttentionOptions()))
    with jax.default_matmul_precision("highest"):
        actual, _ = attend(metadata)
    queries, new_kv, cache, prefix = map(np.asarray, (queries, new_kv, cache, prefix))
    for row in range(batch_size):
        generated = np.stack([cache[:, row + offsets[row, column], :, column] for column in range(length)], 2)
        keys, values = np.concatenate([prefix[:, row // num_beams], generated, new_kv[:, row]], 2)
        np.testing.assert_allclose(actual[row, :, 0], attend_in_float64(queries[row, :, 0], keys, values), atol=1e-5)


@pytest.mark.parametrize("kernel", ["installed", "correct", "wrong"])
def test_gpu_attention_is_used_only_if_it_agrees_with_xla(kernel, monkeypatch, recwarn, request):
    attend_by_length = cudnn_attention._attend_by_length

    def attend_with_mock(queries, cache, lengths, implementation):
        error = kernel == "wrong" and implementation == "cudnn"
        return attend_by_length(queries, cache, lengths, "xla") + error

    if kernel != "installed":
        monkeypatch.setattr(cudnn_attention, "_attend_by_length", attend_with_mock)
    request.addfinalizer(cudnn_attention.is_cudnn_correct.cache_clear)
    queries, new_kv, cache = make_arrays(jnp.bfloat16, (3, 4, 1, 64), (2, 3, 2, 1, 64), (2, 3, 2, 32, 64))
    lengths = np.array([0, 7, 31], np.int32)
    with use_profile(PROFILES["gpu"]):
        attend = jax.jit(lambda step: step.attend(queries, LayerKV(*new_kv), LayerKV(*cache), AttentionOptions()))
        actual, _ = attend(CachedDecode(lengths))
    for row, length in enumerate(lengths):
        keys, values = np.concatenate([np.asarray(cache)[:, row, :, :length], np.asarray(new_kv)[:, row]], 2)
        expected = attend_in_float64(queries[row, :, 0], keys, values)
        np.testing.assert_allclose(np.asarray(actual[row, :, 0], np.float32), expected, atol=0.03)
    assert any("cuDNN" in str(warning.message) for warning in recwarn) == (kernel == "wrong")
    if kernel != "installed":
        assert cudnn_attention.is_cudnn_correct(queries.shape, cache.shape[1:], queries.dtype) == (kernel == "correct")
