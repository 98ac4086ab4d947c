"""Training a tokenizer on a corpus."""

from collections.abc import Iterable, Iterator

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from rage.text.tokenizer import Tokenizer

# This token separates documents, so it is also prepended to each prompt as the BOS token.
EOS_TOKEN = "<|end|>"
EOS_TOKEN_ID = 0
UNKNOWN_TOKEN = "<|unknown|>"
MAX_BPE_TRAINING_CHARACTERS = 50_000_000  # The BPE trainer keeps all distinct words in memory.


def train_bpe_tokenizer(texts: Iterable[str], max_vocab_size: int) -> Tokenizer:
    """Train a byte-level BPE tokenizer on about the first `MAX_BPE_TRAINING_CHARACTERS` characters of `texts`."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=max_vocab_size,
        min_frequency=10,  # The model could not learn rarer tokens, so a small corpus gets a small vocabulary.
        special_tokens=[EOS_TOKEN],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(_limit_texts(texts, MAX_BPE_TRAINING_CHARACTERS), trainer)
    return _make_tokenizer(backend)


def train_character_tokenizer(texts: Iterable[str]) -> Tokenizer:
    """Return a tokenizer with one token for each distinct character in `texts`, after the two special tokens.

    It is a BPE model without merges. The `Fuse` decoder joins the characters without spaces.
    """
    alphabet: set[str] = set()
    for text in texts:
        alphabet.update(text)
    vocabulary = {token: token_id for token_id, token in enumerate([EOS_TOKEN, UNKNOWN_TOKEN, *sorted(alphabet)])}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [], unk_token=UNKNOWN_TOKEN))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens([EOS_TOKEN, UNKNOWN_TOKEN])
    return _make_tokenizer(backend)


def _make_tokenizer(backend: tokenizers.Tokenizer) -> Tokenizer:
    """Configure `backend` to prepend `EOS_TOKEN` to each encoded text, and wrap it in a `Tokenizer`.

    That token separates the training documents, so it also serves as the BOS token.
    """
    backend.post_processor = processors.TemplateProcessing(
        single=f"{EOS_TOKEN} $A", special_tokens=[(EOS_TOKEN, EOS_TOKEN_ID)]
    )
    return Tokenizer(backend)


def _limit_texts(texts: Iterable[str], max_characters: int) -> Iterator[str]:
    """Yield `texts` up to and including the first at which their total length exceeds `max_characters`."""
    num_characters = 0
    for text in texts:
        yield text
        num_characters += len(text)
        if num_characters > max_characters:
            return
