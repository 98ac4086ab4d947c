"""The bytes of each token. Detokenization, stop strings, bans and constraints are all derived from this table."""

import json
import re
from typing import Any

import tokenizers

# Byte-level BPE represents a printable byte by its Latin-1 character, and the others, in order, by U+0100 onward.
UNPRINTABLE_BYTES = [*range(33), *range(127, 161), 173]
BYTE_LEVEL_TO_LATIN_1 = {256 + index: byte for index, byte in enumerate(UNPRINTABLE_BYTES)}
BYTE_FALLBACK_PATTERN = re.compile("<0x([0-9A-Fa-f]{2})>")


def compute_token_bytes(backend: tokenizers.Tokenizer) -> list[bytes]:
    """Return, by token id, the bytes that each token decodes to in mid-text. A special token decodes to its name."""
    decoder = backend.decoder
    decoder_types = _collect_decoder_types(_serialize_decoder(decoder)) if decoder else set()
    decode_tokens = decoder.decode if decoder else " ".join
    # The lengths of the text that a first and a last "a" token decode to.
    prefix_length = len(decode_tokens(["a"]))
    suffix_length = len(decode_tokens(["a", "a"])) - prefix_length

    def convert_to_bytes(token: str) -> bytes:
        """Return the bytes of `token`, a string of the vocabulary. They may be an incomplete UTF-8 sequence."""
        if "ByteLevel" in decoder_types:
            # Byte-level BPE represents each byte by one printable character.
            return token.translate(BYTE_LEVEL_TO_LATIN_1).encode("latin-1", "ignore")
        if "ByteFallback" in decoder_types and (match := BYTE_FALLBACK_PATTERN.fullmatch(token)):
            # A token such as "<0x0A>" stands for one raw byte.
            return bytes.fromhex(match[1])
        # Decoders treat the ends of a text specially, so the token is decoded between two "a" that are then removed.
        return decode_tokens(["a", token, "a"])[prefix_length:-suffix_length].encode()

    vocab_size = backend.get_vocab_size()
    token_bytes = [convert_to_bytes(backend.id_to_token(token_id) or "") for token_id in range(vocab_size)]
    # Special tokens, and all added tokens of a byte-level vocabulary, are stored as literal text.
    for token_id, added_token in backend.get_added_tokens_decoder().items():
        if added_token.special or "ByteLevel" in decoder_types:
            token_bytes[token_id] = added_token.content.encode()
    return token_bytes


def _serialize_decoder(decoder: tokenizers.decoders.Decoder) -> dict[str, Any]:
    """Return the "decoder" entry of tokenizer.json. An empty tokenizer holds it, so no vocabulary is serialized."""
    empty_tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    empty_tokenizer.decoder = decoder
    return json.loads(empty_tokenizer.to_str())["decoder"]


def _collect_decoder_types(decoder_config: dict[str, Any]) -> set[str]:
    """Return the "type" of a serialized decoder and of all decoders nested in it, as in {"Sequence", "Fuse"}."""
    nested_types = map(_collect_decoder_types, decoder_config.get("decoders", []))
    return {decoder_config["type"]}.union(*nested_types)
