"""LoRA adapters, compared with peft."""

import pytest
from models.hf_helpers import (
    assert_generation_matches,
    assert_logits_close,
    compute_hf_logits,
    load_hf_model,
    save_random_model,
    save_tokenizer,
    update_json,
)

import rage

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")


def save_base_model(architecture, directory):
    """Save a random model and its tokenizer to `directory`, and return its logits for INPUT_IDS."""
    logits = save_random_model(architecture, directory)
    save_tokenizer(directory)
    return logits


def save_random_adapter(base_directory, adapter_directory, vocab_size=None, **lora_options):
    """Save a random LoRA adapter of the base model, resized to `vocab_size`. Return peft's model and its logits."""
    base_model = load_hf_model(base_directory)
    if vocab_size:
        base_model.resize_token_embeddings(vocab_size, mean_resizing=False)
    lora_config = peft.LoraConfig(r=3, lora_alpha=5, task_type="CAUSAL_LM", **lora_options)
    peft_model = peft.get_peft_model(base_model, lora_config).eval()
    with torch.no_grad():
        for weight in peft_model.parameters():
            if weight.requires_grad:
                weight += 0.2 * torch.randn_like(weight)
    logits = compute_hf_logits(peft_model)
    peft_model.save_pretrained(adapter_directory)
    return peft_model, logits


@pytest.mark.parametrize(
    ("architecture", "lora_options"),
    [
        ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True, "bias": "all"}),
        ("pythia", {"target_modules": ["query_key_value", "embed_in"], "use_rslora": True}),
        ("mistral", {"target_modules": "all-linear", "alpha_pattern": {"v_proj": 1}, "modules_to_save": ["lm_head"]}),
    ],
)
def test_adapter_matches_peft(architecture, lora_options, tmp_path):
    base_logits = save_base_model(architecture, tmp_path / "base")
    peft_model, expected = save_random_adapter(tmp_path / "base", tmp_path / "adapter", **lora_options)
    lm = rage.load(tmp_path / "adapter", "float32")
    assert_logits_close(lm.model, expected)
    assert abs(base_logits - expected).max() > 0.1
    assert_generation_matches(lm, peft_model.base_model.model)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("architecture", "lora_options", "is_tied"),
    [
        ("mistral", {}, False),
        ("llama", {}, True),
        ("llama", {"target_modules": ["embed_tokens"]}, False),
        ("llama", {"target_modules": ["lm_head"]}, False),
        ("llama", {"modules_to_save": ["lm_head"]}, False),
        ("llama", {"modules_to_save": ["embed_tokens"]}, False),
        ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, None),
    ],
)
def test_adapter_with_added_tokens_matches_peft(architecture, lora_options, is_tied, tmp_path):
    adapter_directory = tmp_path / "adapter"
    save_base_model(architecture, tmp_path / "base")
    lora_options = {"target_modules": ["v_proj"]} | lora_options
    _, expected = save_random_adapter(tmp_path / "base", adapter_directory, vocab_size=33, **lora_options)
    (adapter_directory / "added_tokens.json").write_text('{"<tool>": 31, "<end>": 32}')
    lm = rage.load(adapter_directory, "float32")
    assert_logits_close(lm.model, expected)
    assert lm.encode("a<tool><end>") == [0, 31, 32]
    if is_tied is not None:
        assert lm.decoder.config.tie_embeddings == is_tied


def test_adapter_in_base_directory_matches_transformers(tmp_path):
    base_logits = save_base_model("llama", tmp_path)
    save_random_adapter(tmp_path, tmp_path, target_modules=["v_proj"])
    update_json(tmp_path / "adapter_config.json", base_model_name_or_path=str(tmp_path / "missing"))
    expected = compute_hf_logits(load_hf_model(tmp_path))
    assert abs(base_logits - expected).max() > 0.1
    assert_logits_close(rage.load(tmp_path, "float32").model, expected)


@pytest.mark.parametrize("has_vocabulary", [False, True])
def test_adapter_overrides_chat_template_and_end_tokens(has_vocabulary, tmp_path):
    base_directory = tmp_path / "base"
    adapter_directory = tmp_path / "adapter"
    save_base_model("llama", base_directory)
    save_random_adapter(base_directory, adapter_directory, target_modules=["v_proj"])
    (base_directory / "chat_template.jinja").write_text("A{{ messages[0].content }}")
    lm = rage.load(adapter_directory)
    assert lm.tokenizer.chat("hi") == "Ahi"
    assert lm.model.end_tokens == (2,)

    if has_vocabulary:
        save_tokenizer(adapter_directory)
    tokenizer_config = '{"chat_template": "B{{ messages[0].content }}", "eos_token": "E"}'
    (adapter_directory / "tokenizer_config.json").write_text(tokenizer_config)
    (adapter_directory / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    lm = rage.load(adapter_directory)
    assert lm.tokenizer.chat("hi") == "Bhi"
    assert lm.model.end_tokens == (7, 8, 30)
