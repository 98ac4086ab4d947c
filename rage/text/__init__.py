"""The tokenizer, chat templates, the detokenizer and `LanguageModel`."""
