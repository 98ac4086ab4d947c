"""Candidate filters (search sets) of `EnergySearch`, and their names in sweeps and on the command line."""

import numpy as np

from rage.core.types import History, Logits
from rage.sampling.chain import AnyFilter, Filter
from rage.sampling.truncation import TopK, TopP


class Vocabulary(Filter):
    """The identity logits processor. As the `search` of an `EnergySearch`, it makes all tokens candidates."""

    def __call__(self, logits: Logits, history: History) -> Logits:
        """Return `logits` unchanged."""
        return logits


def parse_search(name: str | AnyFilter) -> AnyFilter:
    """Return the candidate filter named "top-k:K", "nucleus:MASS" or "all". A filter is returned unchanged."""
    if not isinstance(name, str):
        return name
    if name == "all":
        return Vocabulary()
    method, _, argument = name.partition(":")
    if method == "top-k" and argument.isdecimal() and int(argument) > 0:
        return TopK(int(argument))
    if method == "nucleus" and argument.replace(".", "", 1).isdecimal():
        return TopP(float(argument))
    raise ValueError(f"unknown search set {name!r}; expected a name such as top-k:8, nucleus:0.8 or all")


def format_search(search: str | AnyFilter) -> str:
    """Return the canonical name of the candidate filter `search`. This is the inverse of `parse_search`."""
    search = parse_search(search)
    if isinstance(search, TopK) and search.static_k:  # `static_k` is k if that is a compile-time constant.
        return f"top-k:{search.static_k}"
    if isinstance(search, TopP):
        return f"nucleus:{np.format_float_positional(search.p, trim='-')}"
    if isinstance(search, Vocabulary):
        return "all"
    raise ValueError(f"a sweep's search is {search!r:.60}; expected TopK(k), TopP(mass) or Vocabulary()")
