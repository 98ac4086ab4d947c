"""The Cartesian product of a sweep's goals, prompts, settings and seeds, split into batches.

Strategies that differ only in traced hyperparameters are stacked into one strategy with a leading batch axis. A batch
holds rows of a single stack, so that all settings of that stack run the same compiled program.
"""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rage.core.pytree import map_row_settings, validate_range
from rage.core.stacking import get_stacking_key, stack_settings
from rage.decoding.wrappers import extract_wrapper
from rage.evaluation.plans import Plan
from rage.evaluation.summary import Record, SweepSetting
from rage.evaluation.sweep_axes import get_setting_columns, list_settings
from rage.text.topic_prompt import Hinted, format_topic_prompt

MAX_ROWS = 10_000_000

type StrategyKey = tuple[str | None, SweepSetting]  # (goal, setting)


class Row(NamedTuple):
    """The coordinates of one text in the grid."""

    goal: str | None
    prompt: str
    setting: SweepSetting
    seed: int


class StrategyLocation(NamedTuple):
    """Where the strategy for one goal and setting is stored."""

    stack_index: int
    index_in_stack: int
    topic: str | None  # The goal of the `Hinted` wrapper that was removed before stacking, if there was one.


class Grid:
    """All rows of a sweep, and their strategies.

    Attributes:
        columns: The record key of each value of a setting.
        strategies: The strategy for each (goal, setting), before stacking.
    """

    def __init__(self, plan: Plan, goals: Sequence[str | None], prompts: Sequence[str], seeds: Sequence[int]) -> None:
        """Enumerate the rows, and build and stack the strategies of `plan`."""
        self.columns = get_setting_columns(plan.axes)
        self.goals = list(goals)
        self.prompts = list(prompts)
        self.settings = list_settings(plan.axes)
        self._axes: list[list[Any]] = [self.goals, self.prompts, self.settings, list(seeds)]  # In the order of `Row`.
        self._shape = tuple(len(axis) for axis in self._axes)
        validate_range("the seed", seeds, low=0, dtype=np.uint32)
        validate_range("a sweep's number of texts", np.prod(self._shape, dtype=float), low=1, high=MAX_ROWS)
        self.strategies: dict[StrategyKey, Any] = {
            (goal, setting): map_row_settings(_get_single_value, plan.build_strategy(goal, setting))
            for goal, setting in itertools.product(goals, self.settings)
        }
        self._stacks, self._locations = _stack_strategies(self.strategies)

    @property
    def has_topic_prompts(self) -> bool:
        """Whether any strategy of the sweep adds a "Topic: ..." line to its prompts."""
        return any(location.topic for location in self._locations.values())

    def record_to_row(self, record: Record) -> Row:
        """Return the coordinates of `record`. A missing key gives None."""
        goal, prompt, seed = (record.get(key) for key in ("goal", "prompt", "seed"))
        setting = tuple(record.get(column) for column in self.columns)
        return Row(goal, prompt, setting, seed)  # type: ignore[arg-type]

    def row_to_record(self, row: Row) -> Record:
        """Return the coordinates `row` as fields of a record, except the prompt."""
        return dict(zip(self.columns, row.setting, strict=True)) | {"seed": row.seed, "goal": row.goal}

    def get_location(self, row: Row) -> StrategyLocation:
        """Return where the strategy of `row` is stored."""
        return self._locations[row.goal, row.setting]

    def get_topic_prompt(self, row: Row) -> str:
        """Return the "Topic: ..." line that the strategy of the grid point `row` adds to the prompt, or "" if none."""
        topic = self.get_location(row).topic
        return "" if topic is None else format_topic_prompt(topic)

    def get_batch_strategy(self, rows: Sequence[Row]) -> Any:
        """Return a strategy whose sequence `i` has the hyperparameters of `rows[i]`, all from one stack."""
        stack_indices, indices_in_stack, topics = zip(*map(self.get_location, rows), strict=True)
        strategy = map_row_settings(lambda values: values[list(indices_in_stack)], self._stacks[stack_indices[0]])
        # Restore the wrapper that was removed for stacking.
        return strategy if topics[0] is None else Hinted(strategy, topics)

    def compute_missing_mask(self, records: Iterable[Record]) -> np.ndarray:
        """Return a mask [goals, prompts, settings, seeds] that is true for the rows not in `records`."""
        index_maps = [{value: index for index, value in enumerate(axis)} for axis in self._axes]
        missing_mask = np.ones(self._shape, bool)
        for row in map(self.record_to_row, records):
            indices = tuple(index_map.get(value) for value, index_map in zip(row, index_maps, strict=True))
            if None in indices:
                raise ValueError(f"`out` holds a record for {row}; expected only rows of this sweep's grid")
            missing_mask[indices] = False
        return missing_mask

    def iterate_batches(self, row_mask: np.ndarray, max_batch_size: int) -> Iterator[list[Row]]:
        """Yield the rows where `row_mask` [goals, prompts, settings, seeds] is true, in batches of one stack each."""
        stack_indices = np.array(
            [[self._locations[goal, setting].stack_index for setting in self.settings] for goal in self.goals]
        )
        for stack_index in range(len(self._stacks)):
            stack_mask = (stack_indices == stack_index)[:, None, :, None]
            coordinates = np.argwhere(row_mask & stack_mask)
            for start in range(0, len(coordinates), max_batch_size):
                yield [self._get_row(indices) for indices in coordinates[start : start + max_batch_size]]

    def _get_row(self, indices: Iterable[int]) -> Row:
        """Return the row at `indices`, one per axis."""
        return Row(*(axis[index] for axis, index in zip(self._axes, indices, strict=True)))


def _stack_strategies(strategies: dict[StrategyKey, Any]) -> tuple[list[Any], dict[StrategyKey, StrategyLocation]]:
    """Merge the strategies that differ only in traced hyperparameters. Return the stacks, and each key's location.

    A `Hinted` wrapper is removed first, because its static topic would prevent merging.
    """
    groups: dict[Any, list[tuple[StrategyKey, Any, str | None]]] = collections.defaultdict(list)
    for key, wrapped_strategy in strategies.items():
        strategy, hinted = extract_wrapper(wrapped_strategy, Hinted)
        topic = None
        if hinted is not None:
            topic = hinted.goal if isinstance(hinted.goal, str) else _get_single_value(hinted.goal)
        # The wrapper is later restored for a whole batch, so a group cannot mix wrapped and unwrapped strategies.
        groups[get_stacking_key(strategy), topic is None].append((key, strategy, topic))
    stacks = [stack_settings([strategy for _, strategy, _ in group]) for group in groups.values()]
    locations = {
        key: StrategyLocation(stack_index, index_in_stack, topic)
        for stack_index, group in enumerate(groups.values())
        for index_in_stack, (key, _, topic) in enumerate(group)
    }
    return stacks, locations


def _get_single_value(values: Any) -> Any:
    """Return the only element of `values`. More are an error, because the sweep uses the batch axis itself."""
    if len(values) != 1:
        raise ValueError(
            f"a strategy in methods has a hyperparameter with {len(values)} values; expected 1, so pass them as its "
            "strengths"
        )
    return values[0]
