"""Shape buckets: lengths and batch sizes are rounded up to a few values, because each new shape is compiled."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def bucket_length(length: int) -> int:
    """Round `length` up to a positive multiple of 16, to limit recompilation. Above 64, the padding is at most 25%."""
    granularity = max(16, 2 ** (length.bit_length() - 3))  # Four buckets between consecutive powers of two.
    return max(granularity, _divide_rounding_up(length, granularity) * granularity)


def round_up_to_power_of_two(count: int, minimum: int = 1) -> int:
    """Return the smallest power of two that is at least `count`, or `minimum` if that is larger."""
    return max(minimum, 1 << max(count - 1, 0).bit_length())


def bucket_length_coarsely(length: int, minimum: int = 16) -> int:
    """Round a sequence length up to 16, 32, 64, 96, 128, 192, 256, 384 and so on, starting from `minimum`.

    The buckets, which limit recompilation, are the powers of two and, above 64, the midpoints between them.
    """
    power_of_two = round_up_to_power_of_two(length, minimum)
    midpoint = power_of_two * 3 // 4
    if power_of_two > max(64, minimum) and length <= midpoint:
        return midpoint
    return power_of_two


def bucket_batch_size(batch_size: int) -> int:
    """Round a batch size up to 1, 2, 4, 8, 16, 24, or above that to a multiple of 16, to limit recompilation.

    There are no buckets 6 and 12, because CPU kernels are slower for those sizes than for 8 and 16.
    """
    if batch_size <= 16:
        return round_up_to_power_of_two(batch_size)
    if batch_size <= 24:
        return 24
    return bucket_length(batch_size)


def pad_left(rows: Sequence[Sequence[int]], width: int | None = None) -> tuple[Any, Any]:
    """Left-pad sequences of token ids with zeros to a common length.

    Args:
        rows: The token ids of each sequence.
        width: The padded length. By default, the length of the longest sequence, rounded up to a shape bucket.

    Returns:
        The int32 token ids and the attention mask, which is false at padding. Both are NumPy arrays [batch, width].
    """
    lengths = [len(token_ids) for token_ids in rows]
    width = width or bucket_length(max(lengths))
    mask = np.arange(width) >= width - np.array(lengths)[:, None]
    tokens = np.zeros(mask.shape, np.int32)
    tokens[mask] = np.concatenate(rows)
    return tokens, mask


def split_into_equal_batches(num_items: int, max_rows_per_device: int, num_devices: int = 1) -> list[np.ndarray]:
    """Split the indices `range(num_items)` into as few batches as possible, all of the same size.

    The batch size is a multiple of `num_devices`. Slots after the last index are padded with -1.
    """
    num_batches = _divide_rounding_up(num_items, max(max_rows_per_device, 1) * num_devices)
    batch_size = _divide_rounding_up(num_items, num_batches * num_devices) * num_devices
    indices = np.pad(np.arange(num_items), (0, num_batches * batch_size - num_items), constant_values=-1)
    return list(indices.reshape(num_batches, batch_size))
