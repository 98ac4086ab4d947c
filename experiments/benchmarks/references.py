"""Decoding methods in plain PyTorch, written from their papers' formulas. The tests compare tokens with these.

Each function takes transformers models and one prompt's token ids, and returns the new token ids.
"""

from typing import Any

import torch


@torch.inference_mode()
def run_contrastive_search(model: Any, prompt_ids: list[int], max_new_tokens: int, k: int, alpha: float) -> list[int]:
    """Contrastive search. Each step runs the `k` candidates as one batch, and keeps the selected one's KV cache."""
    output = model.base_model(torch.tensor([prompt_ids]), use_cache=True)
    hidden_states, cache = output.last_hidden_state[0], output.past_key_values
    new_ids, selected_index = [], 0
    for _ in range(max_new_tokens):
        probs, candidates = model.lm_head(hidden_states[-1]).softmax(-1).topk(k)
        cache.reorder_cache(torch.full((k,), selected_index))
        candidate_states = model.base_model(candidates[:, None], past_key_values=cache).last_hidden_state[:, 0]
        penalties = torch.cosine_similarity(candidate_states[:, None], hidden_states[None], -1).amax(-1)
        selected_index = int(((1 - alpha) * probs - alpha * penalties).argmax())
        hidden_states = torch.vstack([hidden_states, candidate_states[selected_index]])
        new_ids.append(int(candidates[selected_index]))
    return new_ids


@torch.inference_mode()
def run_dola(model: Any, prompt_ids: list[int], max_new_tokens: int, layers: list[int], alpha: float) -> list[int]:
    """DoLa: contrast the final distribution with the early exit, among `layers`, that diverges most from it."""
    token_ids = list(prompt_ids)
    for _ in range(max_new_tokens):
        output = model(torch.tensor([token_ids]), output_hidden_states=True)
        final_probs = output.logits[0, -1].double().softmax(-1)
        early_log_probs = [
            model.lm_head(output.hidden_states[layer + 1][0, -1]).double().log_softmax(-1) for layer in layers
        ]
        divergences = torch.stack(
            [_compute_jensen_shannon(final_probs, log_probs.exp()) for log_probs in early_log_probs]
        )
        token_ids.append(_select_by_contrast(final_probs, early_log_probs[divergences.argmax()], alpha))
    return token_ids[len(prompt_ids) :]


@torch.inference_mode()
def run_contrastive_decoding(
    expert: Any, amateur: Any, prompt_ids: list[int], max_new_tokens: int, alpha: float, temperature: float
) -> list[int]:
    """Contrastive decoding. `temperature` applies to the amateur's logits."""
    token_ids = list(prompt_ids)
    for _ in range(max_new_tokens):
        expert_logits, amateur_logits = (
            model(torch.tensor([token_ids])).logits[0, -1].double() for model in (expert, amateur)
        )
        amateur_log_probs = (amateur_logits / temperature).log_softmax(-1)
        token_ids.append(_select_by_contrast(expert_logits.softmax(-1), amateur_log_probs, alpha))
    return token_ids[len(prompt_ids) :]


def _compute_jensen_shannon(p: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    mixture_entropy, p_entropy, q_entropy = (torch.special.entr(probs).sum() for probs in ((p + q) / 2, p, q))
    return mixture_entropy - (p_entropy + q_entropy) / 2


def _select_by_contrast(probs: torch.Tensor, other_log_probs: torch.Tensor, alpha: float) -> int:
    """Return the token that maximizes log(probs) - other_log_probs among those with probs >= alpha * max(probs)."""
    is_implausible = probs < alpha * probs.max()
    return int((probs.log() - other_log_probs).masked_fill(is_implausible, -torch.inf).argmax())
