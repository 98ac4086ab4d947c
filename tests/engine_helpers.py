"""A tiny decoder and its reference outputs, for the tests of the engine."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from helpers import make_letter_model, make_tiny_decoder

import rage
from rage.core.profile import get_profile, use_profile

LETTERS = "abcdefghijklmnopqrstuvw"


def make_tiny_lm(rotary=True):
    """Return a tiny random decoder with a tokenizer that has one token for each of `LETTERS`."""
    lm = make_letter_model(np.eye(23), LETTERS)
    return dataclasses.replace(lm, model=make_tiny_decoder(rotary, max_positions=400))


def make_prompts(lengths):
    """Return random prompts of `lengths` letters. They tend to share a prefix, as under a system prompt."""
    rng = np.random.default_rng(0)
    prompts = []
    for length in lengths:
        prefix = "abcabd"[: rng.integers(7)]
        suffix = "".join(rng.choice(list(LETTERS), length))
        prompts.append((prefix + suffix)[:length])
    return prompts


def generate_reference(lm, prompts, strategy, seeds, max_new_tokens, **options):
    """Run `generate` on `prompts` with the keys that `complete` derives from one seed per prompt."""
    keys = jnp.stack([jax.random.fold_in(jax.random.key(seed), 0) for seed in seeds])
    batch = rage.pad_left(list(map(lm.encode, prompts)))
    return rage.generate(keys, lm.model, strategy, *batch, max_new_tokens, **options)


def use_small_batches(profile=None, **changes):
    """Use `profile`, by default this platform's, with one batch of four rows, so that most prompts have to wait."""
    changes = {"max_batch_size": 4, "num_concurrent_batches": 1} | changes
    return use_profile(dataclasses.replace(profile or get_profile(), **changes))
