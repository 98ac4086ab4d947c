"""The speed benchmark's workloads in transformers and CTranslate2."""

import functools
import os
from typing import Any

import ctranslate2
import torch
import transformers
from common import RUNS_DIRECTORY

from rage.text.load import HUB_IDS

GENERATION_SCRIPT = """
import json, sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
prompts, options = json.loads(sys.argv[2])
print(tokenizer.batch_decode(model.generate(**tokenizer(prompts, return_tensors="pt"), **options)))"""


@functools.lru_cache(maxsize=2)
def load_torch_model(name: str) -> Any:
    """Load a transformers model in float32, with its end token disabled, and warm it up."""
    model = transformers.AutoModelForCausalLM.from_pretrained(HUB_IDS.get(name, name), dtype=torch.float32).eval()
    model.generation_config.eos_token_id = None
    model.generation_config.pad_token_id = 0
    generate_with_transformers(model, [[1, 2]], 2)
    return model


@functools.cache
def load_tokenizer(name: str) -> Any:
    return transformers.AutoTokenizer.from_pretrained(HUB_IDS[name])


@functools.lru_cache(maxsize=1)
def load_ctranslate2_generator(name: str, compute_type: str) -> Any:
    """Load a model in CTranslate2, converting it on first use, and warm it up."""
    directory = RUNS_DIRECTORY / "ctranslate2" / name
    if not directory.exists():
        ctranslate2.converters.TransformersConverter(HUB_IDS[name]).convert(str(directory), quantization="float32")
    generator = ctranslate2.Generator(str(directory), compute_type=compute_type, intra_threads=os.cpu_count())
    generate_with_ctranslate2(generator, name, [[1, 2]], 2)
    return generator


@torch.inference_mode()
def generate_with_transformers(model: Any, prompt_ids: list[list[int]], max_new_tokens: int, **options: Any) -> None:
    """Run `model.generate` on one left-padded batch."""
    rows = list(map(torch.tensor, prompt_ids))
    input_ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
    model.generate(input_ids.clip(0), attention_mask=(input_ids >= 0).long(), max_new_tokens=max_new_tokens, **options)


def generate_with_ctranslate2(
    generator: Any, name: str, prompt_ids: list[list[int]], max_new_tokens: int, **options: Any
) -> None:
    """Run `generator`, which holds the model `name`, on one batch."""
    prompts = list(map(load_tokenizer(name).convert_ids_to_tokens, prompt_ids))
    generator.generate_batch(prompts, max_length=max_new_tokens, include_prompt_in_result=False, **options)


@torch.inference_mode()
def score_with_transformers(model: Any, token_ids: list[list[int]]) -> None:
    """Compute each token's log-probability, in batches of 16 rows."""
    for batch in torch.tensor(token_ids).split(16):
        model(batch, use_cache=False).logits.log_softmax(-1)[:, :-1].gather(2, batch[:, 1:, None])


@torch.inference_mode()
def compute_hidden_states(model: Any, token_ids: list[list[int]]) -> None:
    """Run the blocks without the LM head, in batches of 16 rows."""
    for batch in torch.tensor(token_ids).split(16):
        model.base_model(batch, use_cache=False)
