"""The options of `rage generate` that select a decoding strategy, and the construction of that strategy."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import rage
from rage.cli.options import unescape_argument
from rage.core.defaults import Rule
from rage.io.files import read_texts

# Matches the values of --search that leave exactly one candidate token: top-k:1 and nucleus:0.
SINGLE_CANDIDATE_SEARCH = re.compile("top-k:0*1|nucleus:[0.]+")
EARLY_STOPPING_VALUES = {"true": True, "false": False, "never": "never"}


@dataclasses.dataclass(frozen=True)
class FilterOptions:
    """Logits processors, applied in the order listed."""

    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    no_repeat_ngram: int | None = None
    min_new_tokens: int | None = None
    ban_characters: str | None = None
    """Mask all tokens that contain any of these characters, such as 0123456789."""
    temperature: float | None = None
    """0 is greedy decoding; with --goal, 0 selects the token of lowest energy."""
    top_n_sigma: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical: float | None = None
    epsilon: float | None = None
    eta: float | None = None

    @property
    def keeps_single_token(self) -> bool:
        """Whether the truncation options mask all tokens but the most probable."""
        return self.top_k == 1 or self.top_p == 0 or self.min_p == 1

    def build_filters(self, lm: "rage.LanguageModel") -> list[Any]:
        """Return one logits processor for each option that is set, in field order."""

        def make_character_ban(characters: str) -> "rage.Ban":
            return rage.Ban(lm.tokenizer.containing(list(unescape_argument(characters))))

        constructors: dict[str, Callable[[Any], Any]] = {
            "repetition_penalty": rage.RepetitionPenalty,
            "frequency_penalty": rage.FrequencyPenalty,
            "presence_penalty": rage.PresencePenalty,
            "no_repeat_ngram": rage.NoRepeatNgram,
            "min_new_tokens": rage.MinNewTokens,
            "ban_characters": make_character_ban,
            "temperature": rage.Temperature,
            "top_n_sigma": rage.TopNSigma,
            "top_k": rage.TopK,
            "top_p": rage.TopP,
            "min_p": rage.MinP,
            "typical": rage.Typical,
            "epsilon": rage.Epsilon,
            "eta": rage.Eta,
        }
        return [constructors[name](value) for name, value in vars(self).items() if value is not None]


@dataclasses.dataclass(frozen=True)
class SteeringOptions:
    """Steering by energy search."""

    goal: str | None = None
    """A word, phrase or sentence to steer toward."""
    away: str | None = None
    """A word, phrase or sentence to steer away from."""
    like: Path | None = None
    """A file of positive example texts, one per line, to steer toward. Requires --unlike."""
    unlike: Path | None = None
    """A file of negative example texts, one per line, to steer away from. Requires --like."""
    gamma: float | None = None
    """The weight of the log-probability in the energy. A lower value steers more strongly."""
    search: str | None = None
    """The candidate filter: top-k:K, nucleus:MASS or all (the default)."""
    rule: Rule | None = None
    """The steering rule: nudged (the default); lookahead or future, on the world model; or the lab note's rule, with
    argmin or with sampling."""
    hint: bool = False
    """Also prepend the goal to the prompt, as a topic line."""

    def read_kwargs(self) -> dict[str, Any]:
        """Return the options that are set, with the paths `like` and `unlike` replaced by the texts in those files."""
        kwargs = get_specified_options(self, "goal", "away", "like", "unlike")
        if (self.like is None) != (self.unlike is None):
            missing_option = "--like" if self.like is None else "--unlike"
            raise ValueError(f"--like and --unlike must be used together, but {missing_option} is missing")
        for name in ("like", "unlike"):
            if name in kwargs:
                kwargs[name] = list(read_texts(kwargs[name], "text"))
        return kwargs


@dataclasses.dataclass(frozen=True)
class BeamOptions:
    """Beam search."""

    beams: int | None = None
    """The number of beams. With --goal, beams are ranked by energy."""
    length_penalty: float | None = None
    early_stopping: Literal["true", "false", "never"] | None = None

    def get_kwargs(self) -> dict[str, Any]:
        """Return the options that are set, with `early_stopping` converted to the value that `rage.Beam` takes.

        The result is empty without beam search. Raises `ValueError` if another option is set without --beams.
        """
        kwargs = get_specified_options(self, "beams")
        if self.early_stopping is not None:
            kwargs["early_stopping"] = EARLY_STOPPING_VALUES[self.early_stopping]
        return kwargs


def validate_candidate_count(
    filters: FilterOptions, steering_kwargs: dict[str, Any], beam_kwargs: dict[str, Any]
) -> None:
    """Raise `ValueError` if steering or beam search would have one candidate token per step, and so no effect."""
    if steering_kwargs:
        if filters.keeps_single_token or SINGLE_CANDIDATE_SEARCH.fullmatch(steering_kwargs.get("search", "")):
            raise ValueError(
                "--top-k 1, --top-p 0, --min-p 1 and --search top-k:1 or nucleus:0 leave 1 candidate token, but --goal "
                "requires at least 2; to select the token of lowest energy, use --temperature 0"
            )
    elif beam_kwargs and (filters.keeps_single_token or filters.temperature == 0):
        raise ValueError(
            "--top-k 1, --top-p 0, --min-p 1 and --temperature 0 leave 1 candidate token, but --beams requires at "
            "least 2; omit that option, since beam search does not sample"
        )


def build_strategy(
    lm: "rage.LanguageModel", filters: FilterOptions, steering_kwargs: dict[str, Any], beam_kwargs: dict[str, Any]
) -> Any:
    """Return the decoding strategy: steering, beam search, both, or otherwise greedy decoding or sampling."""
    if steering_kwargs:
        energy_search = _build_energy_search(lm, filters, steering_kwargs)
        return _build_beam_search(beam_kwargs, energy=energy_search) if beam_kwargs else energy_search
    if beam_kwargs:
        return _build_beam_search(beam_kwargs, *filters.build_filters(lm))
    if filters.temperature == 0:
        return rage.Greedy(*dataclasses.replace(filters, temperature=None).build_filters(lm))
    return rage.Sample(*filters.build_filters(lm))


def _build_energy_search(lm: "rage.LanguageModel", filters: FilterOptions, steering_kwargs: dict[str, Any]) -> Any:
    """Return the strategy of `rage.steer`. The examples "like" and "unlike" become a cost head, added to any phrase."""
    kwargs = dict(steering_kwargs)
    if "like" in kwargs:
        cost_head = rage.cost_head(lm, kwargs.pop("like"), kwargs.pop("unlike"))
        kwargs["goal"] = {kwargs["goal"]: 1, cost_head: 1} if "goal" in kwargs else cost_head
    return rage.steer(lm, **kwargs, filters=filters.build_filters(lm))


def _build_beam_search(beam_kwargs: dict[str, Any], *filters: Any, energy: Any = None) -> "rage.Beam":
    """Return a beam search that ranks beams by `energy` or, if that is None, by log-probability."""
    kwargs = dict(beam_kwargs)
    num_beams = kwargs.pop("beams")
    return rage.Beam(num_beams, *filters, **kwargs, energy=energy)


def get_specified_options(option_group: Any, *enabling_options: str) -> dict[str, Any]:
    """Return the fields of the dataclass `option_group` that are neither None nor False.

    Raises:
        ValueError: If some fields are set but none of `enabling_options` is, so that they would have no effect.
    """
    options = {name: value for name, value in vars(option_group).items() if value is not None and value is not False}
    if options and options.keys().isdisjoint(enabling_options):
        option_name = next(iter(options)).replace("_", "-")
        raise ValueError(f"--{option_name} requires --{enabling_options[0]}")
    return options
