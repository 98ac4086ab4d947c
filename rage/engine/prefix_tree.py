"""The layout of a packed prefill: prompts in a single row without padding, with each shared prefix once.

The prompts form a trie with a node for each token. Inserting them in sorted order numbers the nodes depth first, so
the descendants of a node directly follow it. A node attends to its ancestors and itself. The nodes are prefilled in
chunks of consecutive indices. Any ancestor of a chunk's node that precedes the chunk is also an ancestor of its first
node, so a chunk needs the cached keys and values of that single path only.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rage.backend.buckets import bucket_length_coarsely, round_up_to_power_of_two
from rage.layers.attention import PackedPrefill

# The minimum length to which the ancestors of a chunk are padded, if all prompts fit in it and otherwise.
SHORT_PREFIX_BUCKET, MIN_PREFIX_BUCKET = 32, 128


class PrefixTree(NamedTuple):
    """A trie of prompts in depth-first order. Each array but `node_indices` has an entry per node, then padding.

    Attributes:
        keys: The key of each node. Prompts share a node as long as their keys are equal.
        positions: The position of each node in its prompts, which is its depth.
        prompt_indices: For each node, the index of a prompt that contains it.
        columns: For each node, its column in that prompt's padded row.
        subtree_ends: For each node, the index after its last descendant.
        node_indices: The node index of each prompt token, [num_prompts, prompt_length]; -1 at padding.
    """

    keys: np.ndarray
    positions: np.ndarray
    prompt_indices: np.ndarray
    columns: np.ndarray
    subtree_ends: np.ndarray
    node_indices: np.ndarray

    @classmethod
    def from_keys(cls, keys: np.ndarray, mask: np.ndarray, num_padding_nodes: int) -> "PrefixTree":
        """Build the trie of integer `keys` [num_prompts, prompt_length], where `mask` is False at padding."""
        prompts = [row[row_mask] for row, row_mask in zip(keys, mask, strict=True)]
        capacity = mask.sum() + num_padding_nodes
        node_keys = np.zeros(capacity, np.int64)
        positions, prompt_indices, columns = np.zeros((3, capacity), np.int32)
        subtree_ends = np.arange(capacity) + 1  # A padding node has no descendant.
        node_indices = np.full(mask.shape, -1, np.int32)
        num_nodes = 0
        path = np.zeros(0, np.int32)  # The nodes of the prompt that was inserted last.
        # In sorted order, a prompt shares its longest prefix with the previous one, and nodes are numbered depth first.
        for prompt_index in sorted(range(len(prompts)), key=lambda index: prompts[index].tolist()):
            prompt = prompts[prompt_index]
            num_shared = count_common_prefix(node_keys[path], prompt)
            new_nodes = num_nodes + np.arange(len(prompt) - num_shared)
            num_nodes += len(new_nodes)
            node_keys[new_nodes] = prompt[num_shared:]
            positions[new_nodes] = np.arange(num_shared, len(prompt))
            prompt_indices[new_nodes] = prompt_index
            columns[new_nodes] = np.flatnonzero(mask[prompt_index])[num_shared:]
            path = np.concatenate([path[:num_shared], new_nodes])
            node_indices[prompt_index, mask[prompt_index]] = path
            subtree_ends[path] = num_nodes
        return cls(node_keys, positions, prompt_indices, columns, subtree_ends, node_indices)

    @property
    def num_nodes(self) -> int:
        """The number of nodes, excluding padding."""
        return int(self.node_indices.max() + 1)

    @property
    def first_prompt_keys(self) -> np.ndarray:
        """The keys of the prompt that sorts first, whose tokens are the first nodes."""
        return self.keys[: (self.node_indices[self.prompt_indices[0]] >= 0).sum()]

    def iterate_chunks(self, first_node: int, chunk_size: int) -> Iterator[np.ndarray]:
        """Yield the node indices from `first_node` on, `chunk_size` at a time. The last chunk is padded to a bucket."""
        for start in range(first_node, self.num_nodes, chunk_size):
            length = min(chunk_size, bucket_length_coarsely(self.num_nodes - start))
            yield np.arange(start, start + length, dtype=np.int32)

    def build_attention_metadata(self, chunk: np.ndarray) -> PackedPrefill:
        """Return the metadata with which each of the nodes `chunk` attends to itself and its ancestors."""
        first_node = chunk[0]
        prompt_nodes = self.node_indices[self.prompt_indices[first_node]]
        ancestors = prompt_nodes[prompt_nodes >= 0][: self.positions[first_node]]
        if first_node > 0:
            min_length = SHORT_PREFIX_BUCKET if self.positions.max() <= SHORT_PREFIX_BUCKET else MIN_PREFIX_BUCKET
            padding = round_up_to_power_of_two(len(ancestors), min_length) - len(ancestors)
            ancestors = np.pad(ancestors, (0, padding), constant_values=-1)
        key_nodes = np.concatenate([ancestors, chunk])[None]
        query_nodes = chunk[:, None]
        # Nodes are numbered depth first, so the subtree of a key is the index range [key, subtree_ends[key]).
        is_visible = (key_nodes >= 0) & (key_nodes <= query_nodes) & (query_nodes < self.subtree_ends[key_nodes])
        relative_positions = np.where(is_visible, self.positions[query_nodes] - self.positions[key_nodes], -1)
        return PackedPrefill(np.asarray(first_node), ancestors.clip(0), relative_positions.astype(np.int32))


def count_common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    """Return the number of leading elements on which two 1-D arrays agree."""
    length = min(len(first), len(second))
    return int(np.cumprod(first[:length] == second[:length]).sum())
