"""The validated arguments of one `complete` or `stream` call, and the inputs of each of its batches."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from rage.backend.buckets import pad_left, round_up_to_power_of_two
from rage.backend.mesh import count_data_shards
from rage.backend.staging import compile_in_stages
from rage.core.pytree import map_row_settings, validate_range
from rage.core.types import Model, Strategy
from rage.decoding.generate import validate_row_settings
from rage.decoding.inputs import MAX_NEW_TOKENS, DecodeInputs, resolve_end_tokens
from rage.decoding.speculative import Speculative, resolve_speculation
from rage.decoding.wrappers import resolve_strategy
from rage.engine.planning import BatchPlan
from rage.engine.scheduler import EMPTY_SLOT
from rage.sampling.chain import Filter
from rage.sampling.samplers import Sample
from rage.search.best_of import MAX_SAMPLES
from rage.search.reward import RewardSearch
from rage.text.constraints import BoundConstraints, Constraints, resolve_max_new_tokens
from rage.text.language_model import LanguageModel
from rage.text.prompt import Prompt, as_list, prepare_prompt
from rage.text.stops import StopStrings, TokenHealingFilter
from rage.text.topic_prompt import Hinted, format_topic_prompts

# Lower bounds on padded sizes, which let most calls share one compilation.
MIN_BUFFER_LENGTH = 128
MIN_KEY_BATCH_SIZE = 64


@dataclass(frozen=True, eq=False)
class GenerationRequest:
    """A validated generation call.

    Completion `i` belongs to prompt `i // num_samples`. Group `g` starts at completion `g * plan.samples_per_group`.

    Attributes:
        lm: The caller's model and tokenizer.
        model: The model to run, with any override and steering edits.
        strategy: The decoding strategy, without wrappers.
        prompts: The tokenized prompts.
        num_samples: The number of completions per prompt.
        token_limits: For each prompt, the maximum number of new tokens that the caller requested.
        max_new_tokens: The largest of `token_limits`, up to the context length.
        seeds: One seed, one per prompt, or one per completion.
        stop_strings: The stop strings, encoded as UTF-8.
        end_tokens: The end-of-sequence token ids.
        constraints: The constraints, bound to the tokenizer.
        speculative: The options of speculative decoding, or None if it is disabled.
        base_model: `model` without steering, for `Completion.log_probs` and `Completion.ranks`.
        reward_search: The options of a search by reward, or None.
    """

    lm: LanguageModel
    model: Model
    strategy: Strategy
    prompts: list[Prompt]
    num_samples: int
    token_limits: np.ndarray
    max_new_tokens: int
    seeds: np.ndarray
    stop_strings: tuple[bytes, ...]
    end_tokens: tuple[int, ...]
    constraints: BoundConstraints
    speculative: Speculative | None
    base_model: Model
    reward_search: RewardSearch | None

    @classmethod
    def create(
        cls,
        lm: LanguageModel,
        prompts: list[Any],
        strategy: Any,
        max_new_tokens: int | Sequence[int] | None,
        *,
        seed: Any = 0,
        n: int = 1,
        stop: str | Sequence[str] | None = None,
        end_tokens: Sequence[int] | None = None,
        chat: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        constraints: Constraints = (),
    ) -> "GenerationRequest":
        """Validate the arguments of a generation call, which `complete` describes, and tokenize its prompts."""
        max_new_tokens = resolve_max_new_tokens(max_new_tokens, constraints)
        token_limits = validate_range("max_new_tokens", max_new_tokens, low=1, high=MAX_NEW_TOKENS, dtype=np.int32)
        if token_limits.shape not in ((), (len(prompts),)):
            raise ValueError(
                f"max_new_tokens has shape {token_limits.shape}; expected an integer or {len(prompts)}, one per prompt"
            )
        num_samples = int(validate_range("n", n, low=1, high=MAX_SAMPLES, dtype=np.int32))
        stop_strings = as_list(() if stop is None else stop)
        encoded_stop_strings = tuple(string.encode() for string in stop_strings)
        if b"" in encoded_stop_strings:
            raise ValueError(f"stop is {stop!r}; expected non-empty strings")
        seeds = np.ravel(validate_range("seed", seed, low=0, dtype=np.uint32))
        if len(seeds) not in (1, len(prompts), len(prompts) * num_samples):
            raise ValueError(
                f"seed has {len(seeds)} entries; expected 1, num_prompts={len(prompts)} or "
                f"num_prompts * n={len(prompts) * num_samples}"
            )

        # Unwrap the strategy. `resolved.model` includes its activation steering, and `resolved.base_model` does not.
        wrapper_classes = [Speculative, Hinted, RewardSearch]
        resolved = resolve_strategy(lm.model, Sample() if strategy is None else strategy, wrapper_classes)
        if reward_search := resolved.wrappers[RewardSearch]:
            reward_search.validate_strategy(resolved.strategy)
        speculative = resolve_speculation(resolved)
        # `speculative.tokenizer` is that of the draft model, the `draft` argument of `Speculative`.
        if speculative and speculative.tokenizer and not lm.tokenizer.has_same_tokens(speculative.tokenizer):
            raise ValueError(f"draft has another tokenizer than {lm.name}; expected the same vocabulary")
        topic_prompts = format_topic_prompts(resolved.wrappers[Hinted], len(prompts))
        tokenized_prompts = [
            prepare_prompt(lm, prompt, chat, topic_prompt, chat_template_kwargs)
            for prompt, topic_prompt in zip(prompts, topic_prompts, strict=True)
        ]
        end_tokens = resolve_end_tokens(resolved.model, end_tokens)
        context_length = resolved.model.context
        request = cls(
            lm=lm,
            model=resolved.model,
            strategy=resolved.strategy,
            prompts=tokenized_prompts,
            num_samples=num_samples,
            token_limits=np.broadcast_to(token_limits, len(prompts)),
            max_new_tokens=min(int(token_limits.max()), context_length),
            seeds=seeds,
            stop_strings=encoded_stop_strings,
            end_tokens=end_tokens,
            constraints=BoundConstraints.create(
                lm.with_model(resolved.base_model), constraints, end_tokens, stop_strings
            ),
            speculative=speculative,
            base_model=resolved.base_model,
            reward_search=reward_search,
        )
        validate_row_settings(request.model, request.strategy, len(prompts), num_samples)
        # This also records the sizes of the constraints' DFA tables, which the memory estimate includes.
        request.constraints.validate_prompts(request.prompts, request.token_budgets)
        request.plan.validate_memory()
        return request

    @functools.cached_property
    def token_budgets(self) -> list[int]:
        """The maximum number of new tokens for each prompt, limited by `model.context`, the maximum sequence length."""
        return np.minimum(
            self.token_limits, [self.model.context - len(prompt.tokens) for prompt in self.prompts]
        ).tolist()

    @functools.cached_property
    def plan(self) -> BatchPlan:
        """The division of the completions into groups and batches."""
        return BatchPlan(
            model=self.model,
            strategy=self.strategy,
            prompt_lengths=np.array([len(prompt.tokens) for prompt in self.prompts]),
            num_samples=self.num_samples,
            max_new_tokens=self.max_new_tokens,
            constraints=self.constraints,
            speculative=self.speculative,
            num_data_shards=count_data_shards(self.lm.mesh),
            allows_threads=not self.reward_search,  # A reward function may use signals, or not be thread-safe.
        )

    def get_completion_prompt(self, completion_index: int) -> Prompt:
        """Return the prompt of a completion. Each prompt has `num_samples` consecutive completion indices."""
        return self.prompts[completion_index // self.num_samples]

    def get_completion_indices(self, group_ids: np.ndarray) -> np.ndarray:
        """Return the request-wide completion indices of the groups `group_ids`: [len(group_ids), samples_per_group].

        An entry `EMPTY_SLOT` repeats another group's indices, so that they are valid.
        """
        group_ids = np.where(group_ids == EMPTY_SLOT, group_ids.max(), group_ids)
        return group_ids[:, None] * self.plan.samples_per_group + np.arange(self.plan.samples_per_group)

    def create_matchers(self, group_ids: np.ndarray) -> list[Any]:
        """Return the host-side grammar state of each row of the groups `group_ids`; empty without a grammar."""
        row_prompt_indices = self._get_prompt_indices(group_ids).repeat(self.plan.rows_per_group).tolist()
        return self.constraints.create_matchers(row_prompt_indices, self.prompts, self.token_budgets)

    def get_token_budgets(self, group_ids: np.ndarray) -> np.ndarray:
        """Return the entry of `token_budgets` for each of `group_ids`."""
        return np.array([self.token_budgets[index] for index in self._get_prompt_indices(group_ids)])

    def get_keys(self, group_ids: np.ndarray) -> np.ndarray:
        """Return the raw PRNG key of each completion in `group_ids`: [len(group_ids), samples_per_group, ...]."""
        return self._keys[self.get_completion_indices(group_ids)]

    def build_batch_inputs(self, group_ids: np.ndarray, prompt_length: int) -> tuple[Model, DecodeInputs, Strategy]:
        """Return the model, decode inputs and strategy for a batch of the sequence groups `group_ids`.

        Per-row hyperparameters are gathered for those groups, and their prompts are left-padded to `prompt_length`. An
        entry `EMPTY_SLOT` gets no remaining context, so its rows start as finished.
        """
        completion_indices = self.get_completion_indices(group_ids)
        prompt_indices = self._get_prompt_indices(group_ids)
        prompts = [self.prompts[index] for index in prompt_indices]

        def gather_setting(setting: Any) -> Any:
            """Select this batch's entries of a hyperparameter that has one per prompt or one per completion."""
            if len(setting) == 1:
                return setting
            return setting[prompt_indices if len(setting) == len(self.prompts) else completion_indices.ravel()]

        model, strategy = map_row_settings(gather_setting, (self.model, self.strategy))
        tokens, mask = pad_left([prompt.tokens for prompt in prompts], prompt_length)
        stop_rule = None
        if self.stop_strings:
            strips_leading_space = [prompt.strips_leading_space for prompt in prompts]
            stop_rule = StopStrings.create(self.lm.tokenizer, self.stop_strings, strips_leading_space)
        inputs = DecodeInputs(
            prompt_tokens=tokens,
            prompt_mask=mask,
            # `model.context` is the maximum sequence length.
            remaining_context=np.where(group_ids == EMPTY_SLOT, 0, model.context - mask.sum(1)).astype(np.int32),
            max_new_tokens=self.token_limits[prompt_indices],
            # The static size is rounded up, so that calls with different `max_new_tokens` share a compilation.
            buffer_length=round_up_to_power_of_two(self.max_new_tokens, MIN_BUFFER_LENGTH),
            end_tokens=self.end_tokens,
            stop_rule=stop_rule,
            constraint=self._build_constraint_filter(prompt_indices.tolist()),
        )
        return model, inputs, strategy

    def _build_constraint_filter(self, prompt_indices: list[int]) -> Filter | None:
        """Return the logits processor for the constraints and token healing of these prompts, or None without any."""
        if self.constraints.automaton_constraints:  # The constraint tables also implement token healing.
            return self.constraints.create_filter(prompt_indices, self.prompts)
        is_healed = self._is_healed[prompt_indices]
        return TokenHealingFilter(self.lm.tokenizer.starts_with_space, is_healed) if self._is_healed.any() else None

    def _get_prompt_indices(self, group_ids: np.ndarray) -> np.ndarray:
        return self.get_completion_indices(group_ids)[:, 0] // self.num_samples

    @functools.cached_property
    def _is_healed(self) -> np.ndarray:
        return np.array([prompt.is_healed for prompt in self.prompts])

    @functools.cached_property
    def _keys(self) -> np.ndarray:
        """Each completion's raw PRNG key, which depends only on its seed and its index among the users of that seed."""
        completion_count = len(self.prompts) * self.num_samples
        # Padding limits the number of shapes that the key derivation compiles.
        indices = np.arange(round_up_to_power_of_two(completion_count, MIN_KEY_BATCH_SIZE), dtype=np.uint32)
        seed_indices, stream_indices = np.divmod(indices % completion_count, completion_count // len(self.seeds))
        return np.asarray(_derive_stream_keys(self.seeds[seed_indices], stream_indices))


@compile_in_stages
@jax.vmap
def _derive_stream_keys(seed: jax.Array, stream_index: jax.Array) -> jax.Array:
    """Return the raw PRNG key of random stream `stream_index` under `seed`, vectorized over both arguments."""
    return jax.random.fold_in(jax.random.PRNGKey(seed), stream_index)
