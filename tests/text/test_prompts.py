"""Compares prompt token ids, BOS and EOS handling, and text scoring with transformers."""

import json

import numpy as np
import pytest
from helpers import make_forced_sampler, make_llama_2_backend

import rage
from rage.cli import main

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TEXTS = ["fox in", " fox", "a</s>fox", "a</s> fox<|endoftext|>b", "Café 中文 🙂\n\nQ:  it's 1987", "<|im_end|>\nuser "]
CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}assistant: "
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Where's the café <b>?"},
    {"role": "assistant", "content": "In town."},
    {"role": "user", "content": "谢谢"},
]


def save_llama_checkpoint(directory, bos=True, eos=False, num_extra_embeddings=0, **settings):
    """Save a tiny Llama checkpoint with `settings` in its tokenizer_config.json, and return the torch model."""
    backend = make_llama_2_backend(bos, eos)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=backend.get_vocab_size() + num_extra_embeddings, initializer_range=0.3, **sizes
    )
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained(directory)
    backend.save(str(directory / "tokenizer.json"))
    default_settings = {
        "tokenizer_class": "LlamaTokenizer",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(default_settings | settings))
    return model


def load_tokenizers(directory):
    """Return the rage tokenizer and the transformers tokenizer of a checkpoint."""
    return rage.Tokenizer.read(directory), transformers.AutoTokenizer.from_pretrained(directory)


def assert_same_chat_token_ids(tokenizer, reference):
    for messages in (CONVERSATION, CONVERSATION[1:2]):
        expected = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert tokenizer.encode(tokenizer.chat(messages)) == expected


@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize("eos", [False, True])
@pytest.mark.parametrize(
    "settings", [{}, {"legacy": True}, {"add_prefix_space": False}, {"tokenizer_class": "PreTrainedTokenizerFast"}]
)
def test_llama_2_token_ids_match_transformers_without_eos(bos, eos, settings, tmp_path):
    for template in (CHAT_TEMPLATE, "{{ bos_token }}" + CHAT_TEMPLATE):
        save_llama_checkpoint(tmp_path, bos, eos, chat_template=template, **settings)
        tokenizer, reference = load_tokenizers(tmp_path)
        eos_suffix = [2] if eos else []
        assert [tokenizer.encode(text) + eos_suffix for text in TEXTS] == reference(TEXTS).input_ids
        assert_same_chat_token_ids(tokenizer, reference)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["gpt2", "smollm2-instruct"])
def test_hub_token_ids_match_transformers_and_empty_prompt_is_document_separator(name):
    lm = rage.load(name)
    reference = transformers.AutoTokenizer.from_pretrained(lm.source)
    assert list(map(lm.encode, TEXTS)) == reference(TEXTS).input_ids
    assert reference.convert_ids_to_tokens(lm.encode("")) == ["<|endoftext|>"]
    if reference.chat_template:
        assert_same_chat_token_ids(lm.tokenizer, reference)


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{% generation %} {{ m.content }}{% endgeneration %}\n{% endfor %}",
        [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": CHAT_TEMPLATE}],
        "{{ messages | tojson }} {{ messages[0] | tojson(indent=2) }}",
        "{% if tools is not none or documents is not none %}Tools.{% endif %}" + CHAT_TEMPLATE,
    ],
)
def test_chat_templates_render_as_in_transformers(template, tmp_path):
    save_llama_checkpoint(tmp_path, chat_template=template)
    assert_same_chat_token_ids(*load_tokenizers(tmp_path))


def test_complete_matches_transformers_for_each_chat_prompt_form(tmp_path):
    model = save_llama_checkpoint(tmp_path, chat_template=CHAT_TEMPLATE)
    lm = rage.load(tmp_path, "float32")
    _, reference = load_tokenizers(tmp_path)
    encoding = reference.apply_chat_template(CONVERSATION[1:2], add_generation_prompt=True, return_tensors="pt")
    expected = model(encoding["input_ids"]).logits[0, -1].log_softmax(-1).max().item()
    question = CONVERSATION[1]["content"]
    for prompt, chat in ((question, True), (CONVERSATION[1:2], False), (lm.tokenizer.chat(question), False)):
        (completion,) = rage.complete(lm, [prompt], rage.Greedy(), chat=chat, max_new_tokens=1)
        assert completion.log_probs == pytest.approx([expected], abs=1e-4)


def test_added_tokens_from_config_are_not_split_and_can_be_eos(tmp_path):
    vocab_size = make_llama_2_backend().get_vocab_size()
    added_tokens = {
        vocab_size + offset: {"content": name, "special": True} for offset, name in enumerate(["<|done|>", "<pad>"])
    }
    save_llama_checkpoint(tmp_path, num_extra_embeddings=1, added_tokens_decoder=added_tokens, eos_token="<|done|>")
    lm = rage.load(tmp_path)
    assert lm.encode("a<|done|>b") == load_tokenizers(tmp_path)[1].encode("a<|done|>b")
    for eos_token_id in (vocab_size, 2):
        (completion,) = rage.complete(
            lm, "a", make_forced_sampler([lm.encode("b")[-1], eos_token_id, 5]), max_new_tokens=3
        )
        assert (completion.text, completion.finish_reason) == (" b", "eos")

    save_llama_checkpoint(
        tmp_path, num_extra_embeddings=2, added_tokens_decoder={vocab_size + 1: added_tokens[vocab_size]}
    )
    with pytest.raises(ValueError, match=r"the id of '<\|done\|>'"):
        rage.load(tmp_path)


@pytest.mark.parametrize("settings", [{}, {"bos_token": None}])
def test_empty_prompt_uses_bos_from_tokenizer_or_model_config(settings, tmp_path):
    model = save_llama_checkpoint(tmp_path, bos=False, **settings)
    lm = rage.load(tmp_path, "float32")
    tokens = torch.tensor([[1, *load_tokenizers(tmp_path)[1].encode("a fox")]])
    assert lm.encode("") == [1]
    assert rage.evaluate(lm, "a fox")["perplexity"] == pytest.approx(
        model(tokens, labels=tokens).loss.exp().item(), 1e-3
    )


@pytest.mark.hub
def test_token_healing_ignores_trailing_space(gpt2):
    without_space, with_space = rage.complete(gpt2, ["My favourite sport is", "My favourite sport is "], rage.Greedy())
    assert without_space.prompt + without_space.text == with_space.prompt + with_space.text
    assert without_space.tokens == with_space.tokens
    np.testing.assert_allclose(
        rage.text_log_probs(gpt2, with_space.text, with_space.prompt)[0], without_space.log_probs, atol=1e-3
    )


@pytest.mark.hub
def test_text_log_probs_realigns_prompt_boundary(gpt2):
    model = transformers.GPT2LMHeadModel.from_pretrained(gpt2.source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt2.source)

    def compute_reference_log_probs(prompt, text):
        """Return transformers' log-probability of each token of `text`, tokenized separately from `prompt`."""
        prompt_ids = tokenizer.encode(prompt)
        token_ids = torch.tensor([prompt_ids + tokenizer.encode(text)])
        log_probs = model(token_ids).logits[0, :-1].log_softmax(-1).gather(1, token_ids.T[1:])
        return log_probs[len(prompt_ids) - 1 :, 0].detach()

    for (prompt, text), equivalent_split in [
        (("Foot", "ball"), ("<|endoftext|>", "Football")),
        (("The goalkee", "per dived"), ("The", " goalkeeper dived")),
        (("Last week", "the planet was seen"), ("Last week", " the planet was seen")),
        (("Last week", ", the planet"), ("Last week", ", the planet")),
    ]:
        expected = compute_reference_log_probs(*equivalent_split)
        np.testing.assert_allclose(rage.text_log_probs(gpt2, text, prompt)[0], expected, atol=2e-3)
    expected_without_space = compute_reference_log_probs("Last week", "the planet")
    for texts, options in ((["the planet"], {"as_written": True}), (["the planet", " it"], {})):
        actual = rage.text_log_probs(gpt2, texts, ["Last week"] * len(texts), **options)[0]
        np.testing.assert_allclose(actual, expected_without_space, atol=2e-3)


def test_score_command_conditions_replies_on_conversation(tmp_path, capsys):
    save_llama_checkpoint(tmp_path, chat_template="{{ bos_token }}[{{ messages[0].content }}]")
    lm = rage.load(tmp_path)
    replies_path = tmp_path / "replies.jsonl"
    (completion,) = rage.complete(
        lm, "Hi", make_forced_sampler(lm.tokenizer.encode("a fox", bare=True)), chat=True, max_new_tokens=2
    )
    replies_path.write_text(json.dumps(completion.to_dict()))
    main(["score", str(replies_path), "--model", str(tmp_path)])
    assert json.loads(capsys.readouterr().out)["perplexity"] == pytest.approx(
        rage.perplexity([completion.log_probs]), 1e-3
    )
