"""Random bigram models for the constraint tests. All have one shape, so that they share compiled functions."""

import functools
import itertools
import string

import tokenizers
from helpers import make_llama_2_backend, make_random_table, make_table_model

import rage
from rage.text.constraints import BoundConstraints
from rage.text.prompt import prepare_prompt

END_TOKEN = 2
TOKENIZER_SIZE = make_llama_2_backend().get_vocab_size()
VOCAB_SIZE = 384  # The model's, which is larger.
TOKENIZER_TYPES = ["byte-level", "byte-fallback"]
# Tokens that span words, characters, JSON values or tags. "Ġ" is a space and "Ċ" a newline.
MERGES = [
    ("f", "o"), ("fo", "x"), ("Ġ", "fox"), ("i", "n"), ("Ġ", "in"), ("Ġ", "a"), ("d", "o"), ("do", "g"), ("a", "b"),
    ("Ã", "©"), ("ä", "\xb8"), ("Ã©", "ä\xb8"), (".", "Ċ"), ('"', ":"), ('"', ","), ("0", "0"), (">", "{"), (">", "x"),
]  # fmt: skip


def _make_byte_level_backend():
    special_tokens = ["<unk>", "<tool>", "</s>"]
    pieces = [*special_tokens, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    merges = [*MERGES, *itertools.product(string.ascii_uppercase[-10:], repeat=2)][: TOKENIZER_SIZE - len(pieces)]
    pieces += map("".join, merges)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(special_tokens)
    return backend


@functools.cache
def build_model(tokenizer_type="byte-level"):
    """Return a random bigram model with a small tokenizer of one of `TOKENIZER_TYPES`."""
    backend = make_llama_2_backend() if tokenizer_type == "byte-fallback" else _make_byte_level_backend()
    probs = make_random_table(0, VOCAB_SIZE)
    probs[:, TOKENIZER_SIZE:] = 0
    model = make_table_model(probs / probs.sum(1, keepdims=True), end_tokens=(END_TOKEN,), context=200)
    return rage.LanguageModel(model, rage.Tokenizer(backend))


def complete_four(constraints, prompts, strategy=None, tokenizer_type="byte-level"):
    """Complete four prompts of under 16 tokens, of which one ends in a space, so that all calls have one shape."""
    assert len(prompts) == 4 and any(prompt.endswith(" ") for prompt in prompts)
    return rage.complete(build_model(tokenizer_type), prompts, strategy, constraints=constraints, max_new_tokens=80)


def create_matcher(constraints, prompt="a", stop=(), max_new_tokens=1000):
    """Return the host-side matcher of `constraints`, which include a `Json` or a `Grammar`, for `build_model()`."""
    bound = BoundConstraints.create(build_model(), constraints, (END_TOKEN,), stop)
    prompts = [prepare_prompt(build_model(), prompt)]
    bound.validate_prompts(prompts, [max_new_tokens])
    return bound.create_matchers([0], prompts, [max_new_tokens])[0]


def count_rejected_tokens(constraints, text, **options):
    """Count the tokens of `text` and the end token from the first masked one on: 0 means that `text` is accepted."""
    matcher = create_matcher(constraints, **options)
    tokens = [*build_model().tokenizer.backend.encode(text).ids, END_TOKEN]
    for index, token in enumerate(tokens):
        if not matcher.compute_mask()[token]:
            return len(tokens) - index
        matcher.consume_token(token)
    return 0
