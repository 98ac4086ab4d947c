"""SentencePiece tokenizers, compared with AutoTokenizer for each combination of model type, class and layout."""

import itertools
import json

import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors

import rage
from rage.text.tokenizer_files import GENERIC_TOKENIZER_MODEL_TYPES

transformers = pytest.importorskip("transformers")

SPECIAL_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
VOCABULARY = [*SPECIAL_TOKENS.values(), "▁", "a", "b", "▁a", "▁b", "▁▁", "▁<PRE>", "▁<MID>", "▁<SUF>", "▁<EOT>"]
TEXTS = ["a b", " a", "  b  a ", "a</s>b", "a</s> b", "</s>a"]
CONFIG_OVERRIDES = [{}, {"legacy": True}, {"legacy": False}, {"add_prefix_space": False}, {"add_prefix_space": True}]


def create_backend(layout):
    """Return a BPE tokenizer that adds the prefix space in its pre-tokenizer ("metaspace") or its normalizer.

    With the `layout` "normalized", the special tokens are normalized too.
    """
    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    merges = [("▁", "a"), ("▁", "b"), ("▁", "▁")]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    if layout == "metaspace":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(
        [tokenizers.AddedToken(token, normalized=layout == "normalized") for token in SPECIAL_TOKENS.values()]
    )
    return backend


@pytest.mark.parametrize("model_type", ["llama", "smollm3", *GENERIC_TOKENIZER_MODEL_TYPES])
@pytest.mark.parametrize("tokenizer_class", ["LlamaTokenizer", "CodeLlamaTokenizerFast", "PreTrainedTokenizerFast"])
def test_token_ids_match_auto_tokenizer(model_type, tokenizer_class, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    is_code_llama = tokenizer_class.startswith("Code") and model_type == "llama"
    texts = [*TEXTS, "▁<PRE> a▁<SUF>b"] if is_code_llama else TEXTS
    for layout, overrides in itertools.product(["metaspace", "prepend", "normalized"], CONFIG_OVERRIDES):
        create_backend(layout).save(str(tmp_path / "tokenizer.json"))
        tokenizer_config = SPECIAL_TOKENS | {"tokenizer_class": tokenizer_class} | overrides
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
        expected = transformers.AutoTokenizer.from_pretrained(tmp_path)(texts).input_ids
        tokenizer = rage.Tokenizer.read(tmp_path)
        assert [tokenizer.backend.encode(text).ids for text in texts] == expected, (layout, tokenizer_config)
