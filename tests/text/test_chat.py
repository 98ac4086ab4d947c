import json

import jax
import pytest
from helpers import make_llama_2_backend

import rage
from rage.cli import main
from rage.text.prompt import prepare_prompt

TEMPLATE = (
    "{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
    "{% for message in messages %}<s>{{ message.role }}:{{ message.reasoning_content }}"
    "{% if message.content is string %}{{ message.content FILTER }}"
    "{% elif message.content %}{% for part in message.content %}{{ part.text }}{% endfor %}{% endif %}"
    "{% for call in message.tool_calls or [] %}{{ call.function.name }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% if enable_thinking is false %}brief{% endif %}{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
QUESTION = {"role": "user", "content": "Sum?"}
TOOL_CALL = {"role": "assistant", "reasoning": "Use add.", "tool_calls": [{"function": {"name": "add"}}]}
TOOL_RESULT = {"role": "tool", "content": "three"}


def create_language_model(template):
    """Return a model whose greedy token depends on the sum of all earlier token ids."""
    tokenizer = rage.Tokenizer(make_llama_2_backend(), {"chat_template": template})
    letter_id = tokenizer.backend.token_to_id("a")

    def compute_logits(tokens):
        return jax.nn.one_hot(letter_id + tokens.cumsum(1) % 52, tokenizer.vocab_size)

    return rage.LanguageModel(rage.Uncached(compute_logits, tokenizer.vocab_size), tokenizer)


@pytest.mark.parametrize("content_filter", ["", "| trim"])
@pytest.mark.parametrize(
    ("messages", "variables", "continues"),
    [
        ([QUESTION], {"enable_thinking": False}, False),
        ([QUESTION, TOOL_CALL, TOOL_RESULT], {"tools": TOOLS}, False),
        ([{"role": "user", "content": [{"type": "text", "text": "Sum?"}]}], {}, False),
        ([QUESTION, {"role": "assistant", "content": "It is "}], {}, True),
        ([QUESTION, {"role": "assistant", "content": "Sum?"}], {}, True),
        ([QUESTION, {"role": "assistant", "content": [{"type": "text", "text": "It"}]}], {}, True),
        ([QUESTION, {"role": "assistant", "content": "Three."}], {"add_generation_prompt": True}, False),
    ],
)
def test_chat_matches_apply_chat_template(messages, variables, continues, content_filter):
    transformers = pytest.importorskip("transformers")
    template = TEMPLATE.replace("FILTER", content_filter)
    reference = transformers.PreTrainedTokenizerFast(tokenizer_object=make_llama_2_backend(), chat_template=template)
    options = {"add_generation_prompt": not continues, "continue_final_message": continues} | variables
    expected = reference.apply_chat_template(messages, tokenize=False, **options)
    assert create_language_model(template).tokenizer.chat(messages, **variables) == expected


def test_chat_continues_final_assistant_message_and_hints_user_message():
    lm = create_language_model(TEMPLATE.replace("FILTER", ""))
    messages = [QUESTION, {"role": "assistant", "content": "It is"}]
    assert lm.tokenizer.chat(messages) == "<s>user:Sum?</s><s>assistant:It is"
    expected = lm.tokenizer.encode("<s>user:Math. Sum?</s><s>assistant:It is")
    assert prepare_prompt(lm, messages, hint="Math. ").tokens == expected


def test_chat_selects_tool_use_template():
    templates = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "{{ tools | length }}"}]
    tokenizer = create_language_model(templates).tokenizer
    assert (tokenizer.chat("Hi"), tokenizer.chat("Hi", tools=TOOLS)) == ("plain", "1")
    with pytest.raises(ValueError, match="expected a list of dicts"):
        tokenizer.chat("Hi", tools=[len])


def test_template_variables_reach_complete_stream_and_command(monkeypatch, tmp_path, capsys):
    lm = create_language_model(TEMPLATE.replace("FILTER", ""))
    messages = [QUESTION, TOOL_CALL, TOOL_RESULT]
    variables = {"enable_thinking": False, "tools": TOOLS}
    expected = rage.complete(lm, lm.tokenizer.chat(messages, **variables), rage.Greedy())[0].text
    assert rage.complete(lm, messages, rage.Greedy())[0].text != expected
    assert rage.complete(lm, messages, rage.Greedy(), chat_template_kwargs=variables)[0].text == expected
    assert "".join(rage.stream(lm, messages, rage.Greedy(), chat_template_kwargs=variables)) == expected

    monkeypatch.setattr(rage, "load", lambda *_: lm)
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"messages": messages}))
    arguments = ["generate", "--prompts", str(tmp_path / "prompts.jsonl"), "--temperature", "0"]
    main([*arguments, "--chat-template-kwargs", json.dumps(variables)])
    assert capsys.readouterr().out == expected + "\n"
    with pytest.raises(SystemExit, match="expected a JSON object"):
        main([*arguments, "--chat-template-kwargs", "enable_thinking=false"])


@pytest.mark.parametrize(
    ("template", "cause"),
    [("{% if %}", "TemplateSyntaxError"), ("{{ 1 // 0 }}", "ZeroDivisionError"), ("{{ 'a'.index('b') }}", "not found")],
)
def test_broken_template_error_names_cause(template, cause):
    with pytest.raises(ValueError, match=f"chat template failed: .*{cause}"):
        rage.complete(create_language_model(template), "Hi", chat=True)


def test_oversized_prompt_is_rejected_from_its_prefix(mini):
    encoded_lengths = []

    class RecordingBackend:
        def __getattr__(self, name):
            return getattr(mini.tokenizer.backend, name)

        def encode(self, text, **options):
            encoded_lengths.append(len(text))
            return mini.tokenizer.backend.encode(text, **options)

    lm = rage.LanguageModel(mini.model, rage.Tokenizer(RecordingBackend()))
    with pytest.raises(ValueError, match="a prompt of 10000000 characters exceeds the context of 128"):
        rage.complete(lm, "word " * 2_000_000)
    assert sum(encoded_lengths) < 10_000
    assert len(lm.encode_prompt(" government" * 126)) == 127  # Many characters, but few enough tokens.
