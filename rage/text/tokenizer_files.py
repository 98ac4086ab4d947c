"""Loading a tokenizer from a checkpoint directory as `AutoTokenizer` does, from settings in several files."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from rage.io.files import read_optional_json, read_text

TOKENIZER_FILES = [
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
]
QWEN_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
END_OF_TEXT_TOKEN = "<|endoftext|>"  # The document separator of GPT-2's tokenizer, and of many derived from it.
CODE_LLAMA_TOKENS = {
    "prefix_token": "▁<PRE>",
    "middle_token": "▁<MID>",
    "suffix_token": "▁<SUF>",
    "eot_token": "▁<EOT>",
}
# For these model types, AutoTokenizer uses tokenizer.json unchanged, whatever tokenizer_class is.
GENERIC_TOKENIZER_MODEL_TYPES = (
    "granite", "ministral", "ministral3", "mistral", "mistral3", "mixtral", "olmo2", "olmo3", "phi3",
)  # fmt: skip
UNBOUNDED_VOCAB_SIZE = 2**31


def read_tokenizer(directory: Path, adapter: Path | None = None) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """Load the tokenizer of the checkpoint in `directory`. Files in the directory `adapter` take precedence.

    Returns:
        The backend, and the merged settings in the format of tokenizer_config.json.
    """
    model_config = read_optional_json(directory / "config.json")
    settings = _read_settings(directory)
    adapter_settings = _read_settings(adapter) if adapter else {}
    model_vocab_size = model_config.get("vocab_size", UNBOUNDED_VOCAB_SIZE)
    if adapter_settings.get("added_tokens_decoder") or adapter_settings.get("added_token_ids"):
        model_vocab_size = UNBOUNDED_VOCAB_SIZE  # The adapter may have resized the embedding.
    if adapter and any((adapter / name).exists() for name in ("tokenizer.json", "merges.txt")):
        directory = adapter
        # The adapter has its own vocabulary, to which the ids of the base's added tokens do not apply.
        settings |= {"added_tokens_decoder": {}, "added_token_ids": {}}
    settings |= adapter_settings
    settings["bos_token_id"] = model_config.get("bos_token_id")

    uses_merges_file = (directory / "merges.txt").exists() and not (directory / "tokenizer.json").exists()
    path = directory / ("vocab.json" if uses_merges_file else "tokenizer.json")
    try:
        if uses_merges_file:
            settings = {"eos_token": END_OF_TEXT_TOKEN} | settings
            backend = _build_byte_level_bpe(directory, settings, model_config)
        else:
            backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises no narrower type.
        raise ValueError(f"cannot read {path}: {error}") from None
    backend.no_padding()
    backend.no_truncation()

    # transformers' Llama classes override the whitespace handling in tokenizer.json.
    tokenizer_class = _get_tokenizer_class(settings, model_config)
    if tokenizer_class == "CodeLlamaTokenizer":
        settings = CODE_LLAMA_TOKENS | settings
        _set_metaspace(backend, settings.get("add_prefix_space"), legacy=False)
    elif tokenizer_class == "LlamaTokenizer":
        _set_metaspace(backend, settings.get("add_prefix_space"), bool(settings.get("legacy")))
    _register_added_tokens(backend, settings, model_vocab_size)
    _register_special_tokens(backend, settings)
    return backend, settings


def _read_settings(directory: Path) -> dict[str, Any]:
    """Return tokenizer_config.json, updated with the settings that are stored in separate files."""
    settings = read_optional_json(directory / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # The legacy format, which has separate files for these tokens.
        settings |= read_optional_json(directory / "special_tokens_map.json")
        if added_token_ids := read_optional_json(directory / "added_tokens.json"):
            settings["added_token_ids"] = added_token_ids
    if (directory / "chat_template.jinja").exists():
        settings["chat_template"] = read_text(directory / "chat_template.jinja")
    return settings


def _get_tokenizer_class(settings: dict[str, Any], model_config: dict[str, Any]) -> str:
    """Return the name of the class whose pre-tokenizer AutoTokenizer would use, or "" for that of tokenizer.json."""
    if model_config.get("model_type") in GENERIC_TOKENIZER_MODEL_TYPES:
        return ""
    return (settings.get("tokenizer_class") or model_config.get("tokenizer_class") or "").removesuffix("Fast")


def get_named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Return the `*_token` entries of the tokenizer `settings` as strings, such as {"bos_token": "<s>"}."""
    contents = {name: get_token_content(value) for name, value in settings.items() if name.endswith("_token")}
    return {name: content for name, content in contents.items() if isinstance(content, str)}


def _build_byte_level_bpe(
    directory: Path, settings: dict[str, Any], model_config: dict[str, Any]
) -> tokenizers.Tokenizer:
    """Build a byte-level BPE tokenizer from the vocab.json and merges.txt in `directory`.

    These files specify no normalizer or pre-tokenizer, so both are inferred from the tokenizer class in `settings`,
    or else from the model type in `model_config`.
    """
    class_or_model_type = settings.get("tokenizer_class") or model_config.get("model_type", "gpt2")
    family = class_or_model_type.lower().removesuffix("fast")
    bpe_model = tokenizers.models.BPE.from_file(str(directory / "vocab.json"), str(directory / "merges.txt"))
    backend = tokenizers.Tokenizer(bpe_model)
    backend.decoder = tokenizers.decoders.ByteLevel()
    if not family.startswith("gpt2"):
        backend.normalizer = tokenizers.normalizers.NFC()
    if family.startswith("qwen"):
        regex_split = pre_tokenizers.Split(tokenizers.Regex(QWEN_SPLIT_PATTERN), "isolated")
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([regex_split, byte_level])
    elif family.startswith(("gpt2", "gptneox", "gpt_neox")):
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    else:
        raise ValueError(f"the pre-tokenizer of {family} is unknown; save the tokenizer as tokenizer.json")
    return backend


def get_token_content(token: Any) -> Any:
    """Return the "content" of a serialized `AddedToken`. Any other value, such as a string, is returned unchanged."""
    return token.get("content") if isinstance(token, dict) else token


def _set_metaspace(backend: tokenizers.Tokenizer, add_prefix_space: bool | None, legacy: bool) -> None:
    """Replace the normalizer of a byte-fallback `backend` by the Metaspace pre-tokenizer of `LlamaTokenizer`.

    The normalizer in Llama 2's tokenizer.json adds a space after each special token. With Metaspace, that happens
    only if `legacy` is set.
    """
    if not getattr(backend.model, "byte_fallback", False):
        return
    if add_prefix_space is False:
        prepend_scheme = "never"
    elif legacy:
        prepend_scheme = "always"
    else:
        prepend_scheme = "first"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme, split=False)


def _register_added_tokens(backend: tokenizers.Tokenizer, settings: dict[str, Any], model_vocab_size: int) -> None:
    """Add to `backend` the added tokens that `settings` list, so that it never splits them, and verify their ids.

    A token whose id is `model_vocab_size` or higher has no embedding, so it is skipped and tokenized as plain text.
    """
    entries_by_id = {
        token_id: {"content": content}
        for content, token_id in settings.get("added_token_ids", {}).items()  # From added_tokens.json.
        if backend.token_to_id(content) is None
    }
    entries_by_id |= {int(token_id): entry for token_id, entry in settings.get("added_tokens_decoder", {}).items()}
    token_ids = sorted(token_id for token_id in entries_by_id if token_id < model_vocab_size)
    backend.add_tokens([tokenizers.AddedToken(**entries_by_id[token_id]) for token_id in token_ids])
    for expected_id in token_ids:
        content = entries_by_id[expected_id]["content"]
        actual_id = backend.token_to_id(content)
        if actual_id != expected_id:
            raise ValueError(f"the tokenizer's files disagree on the id of {content!r}: {expected_id} or {actual_id}")


def _register_special_tokens(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """Mark as special the named and extra special tokens of `settings` that are in the vocabulary of `backend`."""
    added_tokens = {added_token.content: added_token for added_token in backend.get_added_tokens_decoder().values()}
    extra_tokens = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    for content in map(get_token_content, [*get_named_tokens(settings).values(), *extra_tokens]):
        if backend.token_to_id(content) is not None:
            backend.add_special_tokens([added_tokens.get(content, content)])  # An AddedToken keeps its strip options.
