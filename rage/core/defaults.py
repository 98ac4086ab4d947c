"""Default values that the library and the command line both use. This module does not import JAX."""

from typing import Literal

Rule = Literal["nudged", "lookahead", "future", "note", "note-drawn"]  # The values of the `rule` parameter of `steer`.
DEFAULT_RULE: Rule = "nudged"

DEFAULT_MAX_NEW_TOKENS = 32
DEFAULT_MAX_GRAMMAR_TOKENS = 1024  # Under `Json` or `Grammar`, whose text ends by itself and must not be truncated.

# The number of corpus tokens and of optimizer steps with which `fit` trains a world model.
DEFAULT_FIT_TOKENS = 400_000
DEFAULT_FIT_STEPS = 2000

# The axes of the grid that `sweep` evaluates.
DEFAULT_GOALS = ("football goal championship", "planet orbit telescope", "guitar concert album")
DEFAULT_PROMPTS = ("Last week", "The most important thing", "In recent years,", "It was")
DEFAULT_GAMMAS = (0.015, 0.025, 0.05, 0.2)
DEFAULT_SEARCHES = ("top-k:8", "nucleus:0.8", "all")
