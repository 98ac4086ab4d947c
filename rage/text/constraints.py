"""Compilation of constraints for a model's vocabulary and for each prompt."""

import functools
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cachetools
import numpy as np

from rage.constraints.automaton import Automaton, add_stop_strings, intersect_automata, minimize_automaton
from rage.constraints.grammar_matcher import GrammarMatcher, MatcherOptions, compile_grammar
from rage.constraints.json_matcher import JsonMatcher, compile_schema
from rage.constraints.mask import ConstraintFilter, count_entries, estimate_filter_bytes
from rage.constraints.reasoning import build_substring_exclusion, find_closing_tag, prepend_reasoning
from rage.constraints.regex import compile_regex
from rage.constraints.specs import WORD_CHARACTER, Constraint, Excluding, GrammarConstraint, Including, Json
from rage.constraints.tables import LeadingSpaceMode, TokenByteTable, TokenTable
from rage.constraints.vocabulary import GrammarVocabulary
from rage.constraints.word_guide import WordGuide
from rage.core.defaults import DEFAULT_MAX_GRAMMAR_TOKENS, DEFAULT_MAX_NEW_TOKENS
from rage.decoding.inputs import resolve_end_tokens
from rage.models.lookahead import pack_goal_words
from rage.text.language_model import LanguageModel
from rage.text.prompt import Prompt
from rage.text.tokenizer import Tokenizer

Constraints = Constraint | Sequence[Constraint]

TABLE_CACHE_BYTES = 2**28  # A larger table is returned without being cached.


class TableKey(NamedTuple):
    """Everything that determines a `TokenTable`, apart from the vocabulary."""

    constraint_values: tuple[tuple[type[Constraint], Hashable], ...]  # Each constraint's class and the prompt's value.
    starts_in_word: bool
    stop_strings: tuple[str, ...]
    leading_space: LeadingSpaceMode
    closing_tag: str  # Of the reasoning block that the prompt leaves open, or "".
    accompanies_grammar: bool = False  # Whether a `GrammarMatcher` runs the table on the host.


@dataclass(frozen=True, eq=False)
class BoundConstraints:
    """The constraints of one request, bound to a model. Tables are built on demand, since each may take megabytes."""

    lm: LanguageModel
    automaton_constraints: list[Constraint]  # Those that a filter enforces on the device; none if `grammar` is set.
    grammar: GrammarConstraint | None
    exclusions: list[Constraint]  # The `Excluding` constraints that are enforced with `grammar`, on the host.
    end_tokens: tuple[int, ...]
    stop_strings: tuple[str, ...]
    table_sizes: dict[TableKey, int] = field(default_factory=dict)  # The entry count of each table built so far.

    @classmethod
    def create(
        cls, lm: LanguageModel, constraints: Constraints, end_tokens: tuple[int, ...], stop_strings: Sequence[str] = ()
    ) -> "BoundConstraints":
        """Bind `constraints` to the model `lm`. Raise ValueError for a combination that cannot be enforced.

        `end_tokens` are the end-of-sequence ids, and `stop_strings` also end the text.
        """
        constraints = as_constraint_list(constraints)
        if not end_tokens and not all(isinstance(constraint, Including | Excluding) for constraint in constraints):
            raise ValueError("end_tokens is empty; a pattern or a schema needs an end token to end a complete text")
        grammar = next((constraint for constraint in constraints if isinstance(constraint, GrammarConstraint)), None)
        if grammar is None:
            return cls(lm, constraints, None, [], end_tokens, tuple(stop_strings))
        others = [constraint for constraint in constraints if constraint is not grammar]
        for other in others:
            if not isinstance(other, Excluding):  # Independent masks could leave no allowed token.
                raise ValueError(
                    f"{type(grammar).__name__} combines with Excluding and stop strings, not {type(other).__name__}"
                )
        return cls(lm, [], grammar, others, end_tokens, tuple(stop_strings))

    def validate_prompts(self, prompts: Sequence[Prompt], token_budgets: Sequence[int]) -> None:
        """Compile each prompt's constraints. Raise ValueError if they cannot be met within its budget of new tokens.

        A constraint's `values` are one pattern or word list for all prompts, or one per prompt. `automaton_constraints`
        compile to a DFA, whose start state is 0. `grammar` is not checked against
        `token_budgets`.
        """
        for constraint in filter(None, [*self.automaton_constraints, self.grammar, *self.exclusions]):
            value_count = len(constraint.values)
            if value_count not in (1, len(prompts)):
                raise ValueError(
                    f"{type(constraint).__name__} has {value_count} values for {len(prompts)} prompts; "
                    "expected a single value, or one per prompt"
                )
        for index, (prompt, budget) in enumerate(zip(prompts, token_budgets, strict=True)):
            if self.grammar:
                matcher = self._create_matcher(self.grammar, index, prompt, budget)
                if self.exclusions or self.stop_strings:
                    matcher.validate_exclusions()
            if not self.automaton_constraints:
                continue
            min_tokens = self.get_table(index, prompt).min_tokens_to_accept[0]
            if min_tokens > budget:
                is_satisfiable = np.isfinite(min_tokens)
                cause = f"need {min_tokens:.0f} new tokens, and have {budget}" if is_satisfiable else "allow no text"
                raise ValueError(f"after the prompt {prompt.text[:40]!r}, the constraints {cause}")

    def get_table(self, prompt_index: int, prompt: Prompt | None = None) -> TokenTable:
        """Return the token-level DFA of `automaton_constraints` for the prompt at `prompt_index`.

        Its size is recorded in `table_sizes` for memory estimates. Without `prompt`, the text is assumed to start
        inside a word and outside a reasoning block such as `<think>`.
        """
        values = _select_values(self.automaton_constraints, prompt_index)
        # The tag, such as "</think>", that an open reasoning block still needs, or "". The DFA accepts any text up to
        # it, and the constrained text then starts at a word boundary.
        closing_tag = self._find_closing_tag(prompt) if prompt else ""
        # `Including` requires whole words, so it needs to know whether the completion continues the prompt's last word.
        # A reply to a conversation (`messages`) starts a new message, so it never does.
        follows_letter = prompt is None or (not prompt.messages and bool(WORD_CHARACTER.match(prompt.text[-1:])))
        # Only `Including` depends on the word boundary, so other constraints share a table across prompts.
        has_required_words = any(isinstance(constraint, Including) for constraint in self.automaton_constraints)
        starts_in_word = follows_letter and has_required_words and not closing_tag
        # The constraints apply to the text before the first stop string, without any leading space that the output
        # omits, as after token healing. The mode says whether such a space is absent, optional or required.
        key = TableKey(values, starts_in_word, self.stop_strings, _get_leading_space_mode(prompt), closing_tag)
        table = _build_token_table(key, self.lm.tokenizer, self.end_tokens, self.lm.model.vocab_size)
        self.table_sizes[key] = count_entries(table)
        return table

    def create_filter(self, indices: Sequence[int], prompts: Sequence[Prompt] | None = None) -> ConstraintFilter:
        """Return the filter that enforces `automaton_constraints` for the prompts at `indices` of `prompts`."""
        tables = {index: self.get_table(index, prompts[index] if prompts else None) for index in set(indices)}
        guide = None
        if any(constraint.uses_lookahead for constraint in self.automaton_constraints):
            words = {index: self._encode_required_words(index) for index in tables}
            guide = WordGuide([words[index] for index in indices], self.lm.find_lookahead("words"))
        return ConstraintFilter.from_tables([tables[index] for index in indices], guide)

    def _encode_required_words(self, prompt_index: int) -> np.ndarray:
        """Return the packed tokens of a prompt's required words, each as its first alternative in mid-sentence."""
        tokenizer = self.lm.tokenizer
        values: Any = _select_values(self.automaton_constraints, prompt_index)
        words = [alternatives[0] for kind, value in values if kind.uses_lookahead for alternatives in value]
        space = tokenizer.leading_space
        return pack_goal_words([tokenizer.backend.encode(space + word, add_special_tokens=False).ids for word in words])

    def estimate_bytes(self, prompt_count: int) -> int:
        """Return an upper bound on the memory of the DFA tables of a batch of `prompt_count` prompts.

        Call `validate_prompts` first: it builds each distinct table and records its entry count in `table_sizes`.
        """
        largest_sizes = sorted(self.table_sizes.values(), reverse=True)[:prompt_count]
        return estimate_filter_bytes(sum(largest_sizes))

    def create_matchers(
        self, indices: Sequence[int], prompts: Sequence[Prompt], token_budgets: Sequence[int]
    ) -> list[GrammarMatcher]:
        """Return a matcher, which computes a sequence's token masks, for each of `indices`; [] without `grammar`.

        `indices` index `prompts` and `token_budgets`, the maximum number of new tokens of each prompt.
        """
        if self.grammar is None:
            return []
        return [self._create_matcher(self.grammar, index, prompts[index], token_budgets[index]) for index in indices]

    def _create_matcher(
        self, grammar: GrammarConstraint, prompt_index: int, prompt: Prompt, token_budget: int
    ) -> GrammarMatcher:
        """Return the matcher of an empty completion of `prompt`. Its parser and its table are cached across calls."""
        vocabulary_key = (self.lm.tokenizer, self.end_tokens, self.lm.model.vocab_size)
        closing_tag = self._find_closing_tag(prompt)
        exclusion_table = None
        if self.exclusions or self.stop_strings:
            values = _select_values(self.exclusions, prompt_index)
            leading_space: LeadingSpaceMode = "optional" if prompt.strips_leading_space else "none"
            key = TableKey(values, False, self.stop_strings, leading_space, closing_tag, accompanies_grammar=True)
            exclusion_table = _build_token_table(key, *vocabulary_key)
        delimiters = tuple(delimiter.encode() for delimiter in dict.fromkeys([closing_tag, grammar.after]) if delimiter)
        options = MatcherOptions(token_budget, delimiters, exclusion_table, tuple(map(str.encode, self.stop_strings)))
        [source] = grammar.select_prompts([prompt_index]).values
        vocabulary = _build_grammar_vocabulary(*vocabulary_key)
        if isinstance(grammar, Json):
            return JsonMatcher(compile_schema(source, vocabulary, bool(delimiters)), options)
        parser = compile_grammar(source, vocabulary, bool(delimiters), prompt.strips_leading_space)
        return GrammarMatcher(parser, vocabulary, options)

    def _find_closing_tag(self, prompt: Prompt) -> str:
        """Return the tag, such as "</think>", that closes the reasoning block that `prompt` leaves open, or ""."""
        return find_closing_tag(prompt.tokens, self.lm.tokenizer.spellings)  # `spellings`: each token id's bytes.


def constrain(lm: LanguageModel, constraints: Constraints, end_tokens: Sequence[int] | None = None) -> ConstraintFilter:
    """Build a logits processor that enforces `constraints`, for `generate` and other functions on token arrays.

    Args:
        lm: The model and tokenizer whose vocabulary the constraints are compiled for.
        constraints: One or more of `Including`, `Excluding`, `Regex` and `OneOf`. `Json` and `Grammar` are supported
            only by the functions that take text prompts, such as `complete`.
        end_tokens: The end-of-sequence token ids. By default, those of the model.

    Returns:
        A filter. Put it first in its sampler: an earlier filter such as `TopK` could remove every allowed token.
    """
    bound = BoundConstraints.create(lm, constraints, resolve_end_tokens(lm.model, end_tokens))
    if not bound.automaton_constraints:
        raise ValueError("a filter needs Including, Excluding, Regex or OneOf; pass Json or Grammar to complete")
    # A constraint's `values` are one pattern or word list for all prompts, or one per prompt.
    prompt_counts = {len(constraint.values) for constraint in bound.automaton_constraints} - {1}
    if len(prompt_counts) > 1:
        counts_text = " and ".join(map(str, prompt_counts))
        raise ValueError(f"the constraints have values for {counts_text} prompts; expected equal counts")
    return bound.create_filter(range(max(prompt_counts, default=1)))


def resolve_max_new_tokens[T](max_new_tokens: T | None, constraints: Constraints) -> T | int:
    """Return `max_new_tokens` or, if it is None, the default for `constraints`."""
    if max_new_tokens is not None:
        return max_new_tokens
    has_grammar = any(isinstance(constraint, GrammarConstraint) for constraint in as_constraint_list(constraints))
    return DEFAULT_MAX_GRAMMAR_TOKENS if has_grammar else DEFAULT_MAX_NEW_TOKENS


def as_constraint_list(constraints: Constraints) -> list[Constraint]:
    """Return one constraint or a sequence of them as a list. Raise ValueError for any other value."""
    items: list[Any] = list(constraints) if isinstance(constraints, list | tuple) else [constraints]
    for item in items:
        if not isinstance(item, Constraint):
            raise ValueError(
                f"constraints contains {item!r:.60}; expected Including, Excluding, Regex, OneOf, Json or Grammar"
            )
    return items


def _select_values(constraints: list[Constraint], prompt_index: int) -> tuple[tuple[type[Constraint], Hashable], ...]:
    """Return each constraint's class, and its pattern or word list for the prompt at `prompt_index`."""
    return tuple((type(constraint), constraint.select_prompts([prompt_index]).values[0]) for constraint in constraints)


def _get_leading_space_mode(prompt: Prompt | None) -> LeadingSpaceMode:
    """Return whether the first token generated after `prompt` starts with a space that the output text omits.

    The space is "required" after token healing (`is_healed`), which removed the prompt's trailing space. It is
    "optional" after an empty prompt if the tokenizer adds a prefix space. Otherwise the mode is "none".
    """
    if not (prompt and prompt.strips_leading_space):
        return "none"
    return "required" if prompt.is_healed else "optional"


def _count_table_bytes(table: TokenTable) -> int:
    return sum(array.nbytes for array in table)


@cachetools.cached(cachetools.LRUCache(TABLE_CACHE_BYTES, _count_table_bytes), lock=threading.Lock())
def _build_token_table(key: TableKey, tokenizer: Tokenizer, end_tokens: tuple[int, ...], vocab_size: int) -> TokenTable:
    """Compile one prompt's constraints, `key`, to a DFA over tokens, with each state's distance to acceptance.

    The constraints' character DFAs are intersected. They apply after `key.closing_tag`, such as `</think>`, if there is
    one, and before the first stop string. Results are cached up to a total byte size.

    - `key.starts_in_word`: the prompt ends in a letter, so the start of the text is not a word boundary.
    - `key.leading_space`: whether an unconstrained space before the text is absent, optional or required.
    - `end_tokens`: the end-of-sequence ids, which get no transitions; the filter allows them in accepting states.
    - `vocab_size`: the size of the model's logits, which may differ from the tokenizer's vocabulary.
    """
    automata = []
    for constraint_type, value in key.constraint_values:
        automata += constraint_type.build_automata(value, key.starts_in_word)
    tag = key.closing_tag
    if tag and any(tokenizer.spellings[token] == tag.encode() for token in tokenizer.special_tokens):
        # The tag is a special token (`spellings` has each token's bytes), which the output omits. Forbid it in the
        # constrained text, where the DFA would count characters that the output lacks.
        automata.append(build_substring_exclusion([tag]))
    automaton = intersect_automata(automata or [compile_regex("(?s).*")])
    if tag:
        automaton = prepend_reasoning(automaton, tag)
    if key.stop_strings:
        automaton = _add_stop_strings(key, automaton)
    # A grammar decides itself which special tokens it allows.
    excluded_ids = frozenset(end_tokens) | (
        frozenset() if key.accompanies_grammar else _list_omitted_tokens(tokenizer, tag)
    )
    vocabulary = _build_token_byte_table(tokenizer, excluded_ids, vocab_size)
    # For `Including`, the table also gets costs, with which the filter biases logits toward the words to include.
    use_lookahead = any(constraint_type.uses_lookahead for constraint_type, _ in key.constraint_values)
    return TokenTable.from_automaton(automaton, vocabulary, key.leading_space, use_lookahead)


def _add_stop_strings(key: TableKey, automaton: Automaton) -> Automaton:
    """Return `automaton` with `key.stop_strings` allowed after an accepted text or, beside a grammar, nowhere.

    A `GrammarMatcher` allows them itself, once its text is complete.
    """
    if key.accompanies_grammar:
        return minimize_automaton(intersect_automata([automaton, build_substring_exclusion(key.stop_strings)]))
    return add_stop_strings(key.stop_strings, automaton)


def _list_omitted_tokens(tokenizer: Tokenizer, closing_tag: str) -> frozenset[int]:
    """Return the special tokens except `closing_tag`, which must be generated to end a reasoning block."""
    return frozenset(token for token in tokenizer.special_tokens if tokenizer.spellings[token] != closing_tag.encode())


@functools.lru_cache(maxsize=4)
def _build_token_byte_table(tokenizer: Tokenizer, excluded_ids: frozenset[int], vocab_size: int) -> TokenByteTable:
    """Return the bytes of the tokens that are not in `excluded_ids`, cached across constraints."""
    return TokenByteTable.from_token_bytes(tokenizer.spellings, excluded_ids, vocab_size)


@functools.lru_cache(maxsize=4)
def _build_grammar_vocabulary(tokenizer: Tokenizer, end_tokens: tuple[int, ...], vocab_size: int) -> GrammarVocabulary:
    """Return a lookup of tokens by their bytes, used to compute which tokens a grammar allows next.

    It is cached across grammars. `end_tokens`, the end-of-sequence ids, may only follow a complete document.
    `vocab_size` is the size of the model's logits, to which `tokenizer.spellings`, the bytes of each token id, is
    truncated or padded.
    """
    return GrammarVocabulary(tokenizer.backend, tokenizer.spellings, tokenizer.special_tokens, vocab_size, end_tokens)
