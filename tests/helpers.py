"""Small models and inputs whose expected outputs can be computed by hand, and subprocess helpers."""

import dataclasses
import functools
import json
import os
import string
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers

import rage
from rage.models.config import DecoderConfig
from rage.models.decoder import Decoder


def safe_log(probs):
    """Return `log(probs)` as float32, with -inf and no warning for a probability of 0."""
    with np.errstate(divide="ignore"):
        return np.log(np.asarray(probs, np.float64)).astype(np.float32)


def log_softmax(logits):
    """Compute a float64 NumPy reference of the log-softmax over the last axis."""
    shifted_logits = np.asarray(logits, np.float64) - np.asarray(logits).max(-1, keepdims=True)
    return shifted_logits - np.log(np.exp(shifted_logits).sum(-1, keepdims=True))


def get_unmasked_ids(logits):
    """Return the set of token ids with a finite value in `logits` [vocab_size]."""
    return set(np.flatnonzero(np.isfinite(logits)).tolist())


def make_keys(*shape, seed=0):
    """Return an array of independent PRNG keys with the shape `shape`."""
    return jax.random.split(jax.random.key(seed), shape)


def _look_up_logits(logit_table, tokens):
    """Return the row of `logit_table` [vocab_size, vocab_size] for each id in `tokens`."""
    return logit_table[tokens]


def make_table_model(probs, **options):
    """Return a bigram model with the transition matrix `probs[last_token][next_token]`."""
    return rage.Uncached(jax.tree_util.Partial(_look_up_logits, safe_log(probs)), len(probs), **options)


def make_random_table(seed, vocab_size):
    """Return a random transition matrix [vocab_size, vocab_size] whose rows sum to 1."""
    return np.random.default_rng(seed).dirichlet(np.ones(vocab_size), vocab_size)


@functools.cache
def make_tiny_decoder(rotary=False, **config_overrides):
    """Return a random two-layer decoder in the style of GPT-2, or of Llama if `rotary` is true.

    The weights are large, so that the logits are sensitive to each token and position.
    """
    config = DecoderConfig(
        vocab_size=23,
        max_positions=64,
        hidden_size=16,
        num_layers=2,
        num_heads=4,
        num_kv_heads=4,
        head_dim=4,
        intermediate_size=24,
    )
    if rotary:
        config = dataclasses.replace(config, rope_theta=100.0, num_kv_heads=2, norm="rms", mlp="swiglu")
    config = dataclasses.replace(config, **config_overrides)
    param_shapes = jax.eval_shape(lambda: Decoder.random(jax.random.key(0), config).params)
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda leaf: jnp.asarray(rng.normal(0, 0.6, leaf.shape), "float32"), param_shapes)
    return Decoder(params, config)


def make_history(sequences, num_generated=0, end_tokens=(), num_unused_columns=2):
    """Return a left-padded `History` of the token id lists `sequences`, which end in `num_generated` new tokens."""
    tokens, mask = rage.pad_left(sequences, max(map(len, sequences)) + 1)
    prompt_length = tokens.shape[1] - num_generated
    right_padding = ((0, 0), (0, num_unused_columns))
    counts = jnp.full(len(sequences), num_generated)
    return rage.History(jnp.pad(tokens, right_padding), jnp.pad(mask, right_padding), counts, prompt_length, end_tokens)


def make_turn(logits, latent=None, history=None, lookahead=None):
    """Return a `Turn` with `history`. By default the prompt is [0] and the hidden state equals `logits`."""
    logits = jnp.atleast_2d(jnp.asarray(logits, "float32"))
    history = history or make_history([[0]] * len(logits))
    return rage.Turn(logits, logits if latent is None else latent, history, lookahead)


def get_token_lists(generation):
    """Return the generated token ids of each sequence as a list, without padding."""
    tokens = np.reshape(generation.tokens, (-1, generation.tokens.shape[-1]))
    return [row[:length].tolist() for row, length in zip(tokens, np.ravel(generation.lengths), strict=True)]


def make_letter_model(probs, alphabet, **options):
    """Return a bigram `LanguageModel` with the transition matrix `probs`, whose tokens are the strings `alphabet`."""
    vocabulary = {token: token_id for token_id, token in enumerate(alphabet)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.decoder = tokenizers.decoders.Fuse()
    return rage.LanguageModel(make_table_model(probs, **options), rage.Tokenizer(backend))


def make_corpus_lines(num_lines=400):
    """Return lines of eight random words, which include characters of one to four UTF-8 bytes."""
    rng = np.random.default_rng(0)
    return [" ".join(rng.choice(["café", "東京", "🙂", "river", "stone", "sky"], 8)) for _ in range(num_lines)]


def start_python(script, *args, num_devices=1, **popen_options):
    """Start `python -c script *args` with `num_devices` virtual CPU devices and a piped stdout. Return the process."""
    environment = os.environ | {
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count={num_devices}",
        "JAX_PLATFORMS": "cpu",
    }
    command = [sys.executable, "-c", script, *map(str, args)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, **popen_options)


def read_json_output(process):
    """Wait for `process` to exit successfully, and parse the last line of its stdout as JSON."""
    try:
        stdout, _ = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == 0
    return json.loads(stdout.splitlines()[-1])


def make_forced_sampler(token_ids):
    """Return a sampler that generates exactly the sequence `token_ids`."""
    return rage.Greedy(jax.tree_util.Partial(_force_next_token, np.array(token_ids)))


def _force_next_token(token_ids, logits, history):
    """Mask `logits` [batch, vocab_size] to -inf, except at the entry of `token_ids` for each row's current step."""
    next_token_ids = token_ids[history.count].reshape(-1, 1)
    return jnp.where(jnp.arange(logits.shape[-1])[None] == next_token_ids, logits, -jnp.inf)


def make_llama_2_backend(bos=True, eos=False):
    """Return a small tokenizer with the structure of Llama 2's. `bos` and `eos` select the tokens that it adds."""
    special_tokens = ["<unk>", "<s>", "</s>"]
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    merges = [("▁", letter) for letter in string.ascii_letters] + [("▁f", "o"), ("▁fo", "x"), ("i", "n")]
    tokens = [*special_tokens, *byte_tokens, *"▁.:?é中", *string.ascii_letters, *map("".join, merges)]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    normalizers = tokenizers.normalizers
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    decoders = tokenizers.decoders
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    backend.add_special_tokens(special_tokens)
    prefix = "<s> " if bos else ""
    suffix = " </s>" if eos else ""
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{prefix}$A{suffix}", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return backend
