"""The architecture hyperparameters of a decoder."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from jax.sharding import Mesh

# The key in rage.json of each field of `DecoderConfig`. The keys are part of the file format, and never change.
STORED_KEYS = {
    "vocab_size": "vocab_size",
    "max_positions": "context",
    "hidden_size": "width",
    "num_layers": "layers",
    "num_heads": "heads",
    "num_kv_heads": "kv_heads",
    "head_dim": "head_size",
    "intermediate_size": "mlp_width",
    "end_tokens": "end_tokens",
    "norm": "norm",
    "norm_epsilon": "norm_epsilon",
    "norm_placement": "norm_places",
    "mlp": "mlp",
    "use_parallel_residual": "parallel",
    "rope_theta": "rope_theta",
    "partial_rotary_factor": "rotary_share",
    "linear_scaling": "linear_scaling",
    "llama3_scaling": "llama3_scaling",
    "yarn_scaling": "yarn_scaling",
    "no_rope_layers": "unrotated_layers",
    "sliding_window": "window",
    "sliding_layers": "sliding_layers",
    "sliding_rope_theta": "sliding_theta",
    "qkv_bias": "qkv_bias",
    "output_bias": "output_bias",
    "mlp_bias": "mlp_bias",
    "qk_norm": "qk_norm",
    "qk_norm_across_heads": "qk_norm_across_heads",
    "query_pre_attn_scalar": "query_size",
    "attn_logit_softcapping": "score_cap",
    "final_logit_softcapping": "logit_cap",
    "embedding_scale": "embedding_scale",
    "tie_embeddings": "tied_head",
    **{name: name for name in (
        "longrope_scaling", "query_position_scaling", "residual_scale", "logit_scale", "expert_layers", "num_experts",
        "num_experts_per_token", "expert_intermediate_size", "normalize_expert_coefficients", "shared_mlp",
        "rotated_pair_fraction", "qkv_projections", "value_norm", "has_attention_gate", "has_output_scale",
        "layer_input_size", "recurrent_layers", "delta_net_sizes", "layer_overrides",
    )},
}  # fmt: skip
# Other keys are omitted while they have their default, because a training run resumes only if its record is equal.
ALWAYS_STORED_KEYS = (
    "end_tokens", "norm", "norm_epsilon", "mlp", "rope_theta", "llama3_scaling", "qkv_bias", "output_bias", "mlp_bias",
    "qk_norm", "tied_head",
)  # fmt: skip


class LayerConfig(NamedTuple):
    """The hyperparameters that can differ between the layers of a decoder."""

    sliding_window: int | None  # The number of tokens that a query attends to, itself included; None for all.
    rope_index: int | None  # The layer's entry of `DecoderConfig.compute_inverse_frequencies`; None for no RoPE.
    has_experts: bool = False
    is_recurrent: bool = False


@dataclass(frozen=True)
class DecoderConfig:
    """The architecture of a decoder. The defaults are those of GPT-2.

    Attributes:
        vocab_size: The number of tokens.
        max_positions: The maximum sequence length.
        hidden_size: The size of the residual stream.
        num_layers: The number of transformer blocks.
        num_heads: The number of query heads.
        num_kv_heads: The number of key and value heads.
        head_dim: The size of each head.
        intermediate_size: The size of the MLP's hidden layer.
        end_tokens: The end-of-sequence token ids.
        norm: LayerNorm, RMSNorm, or Gemma's RMSNorm, which multiplies by `1 + scale`.
        norm_epsilon: The constant that each norm adds to the variance.
        norm_placement: Whether the norms precede attention and the MLP, follow them, or both.
        mlp: The MLP's activation. "gelu" is the tanh approximation; "swiglu" and "geglu" are gated.
        use_parallel_residual: Whether the MLP takes the block's input instead of the residual after attention.
        rope_theta: The RoPE base, or None for learned position embeddings.
        partial_rotary_factor: The fraction of a head's dimensions that RoPE rotates.
        linear_scaling: The factor of linear RoPE scaling.
        llama3_scaling: The factor, low_freq_factor, high_freq_factor and original context length of Llama 3 scaling.
        yarn_scaling: The factor, the first and last pair index of the ramp, and the attention factor of YaRN.
        no_rope_layers: The indices of the layers without RoPE.
        sliding_window: The number of tokens that a query of `sliding_layers` attends to, or None for all.
        sliding_layers: The indices of the sliding-window attention layers.
        sliding_rope_theta: The base of a separate, unscaled RoPE for `sliding_layers`, if they have one.
        qkv_bias: Whether the query, key and value projections have a bias.
        output_bias: Whether the attention output projection has a bias.
        mlp_bias: Whether the MLP's projections have a bias.
        qk_norm: Whether queries and keys are normalized per head.
        qk_norm_across_heads: Whether queries and keys are normalized before they are split into heads.
        query_pre_attn_scalar: Attention scores are divided by its square root. It defaults to `head_dim`.
        attn_logit_softcapping: The tanh soft cap of the attention scores.
        final_logit_softcapping: The tanh soft cap of the output logits.
        embedding_scale: The factor that multiplies the input embeddings.
        tie_embeddings: Whether the LM head is the embedding matrix.
        longrope_scaling: The divisor of each pair's frequency under LongRoPE, then its attention factor.
        query_position_scaling: Llama 4's beta and period: queries are multiplied by
            `1 + beta * log(1 + position // period)`.
        residual_scale: The factor that multiplies the outputs of attention and the MLP.
        logit_scale: The factor that multiplies the output logits.
        expert_layers: The indices of the layers whose MLP is a mixture of experts.
        num_experts: The number of experts in each of `expert_layers`.
        num_experts_per_token: The number of experts that the router selects.
        expert_intermediate_size: The size of an expert's hidden layer.
        normalize_expert_coefficients: Whether the selected experts' probabilities are rescaled to sum to 1.
        shared_mlp: Whether `expert_layers` also run the dense MLP: "gated" by a sigmoid, as in Qwen3.5, or with both
            branches "normalized", as in Gemma 4.
        rotated_pair_fraction: The fraction of RoPE's pairs with a nonzero frequency, outside `sliding_layers`.
        qkv_projections: What a layer projects. With "qk", the values are the keys before their norm. With "q", it
            attends to the cache of an earlier layer; see `find_kv_source`.
        value_norm: Whether the values are RMS-normalized per head, without a scale.
        has_attention_gate: Whether each query head also projects a sigmoid gate for its output.
        has_output_scale: Whether a learned scalar multiplies each block's output.
        layer_input_size: The size of the extra token embedding that each layer adds to the residual stream, or 0.
        recurrent_layers: The indices of the layers with a gated delta net in place of attention.
        delta_net_sizes: The fields of `DeltaNetSizes` for those layers.
        layer_overrides: For each layer, the pairs of a field name and the value that it has there; or () if none.
        mesh: The device mesh, if the weights are sharded over its "model" axis. It is not stored.
    """

    vocab_size: int
    max_positions: int
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    intermediate_size: int
    end_tokens: tuple[int, ...] = ()
    norm: Literal["layer", "rms", "rms from 1"] = "layer"
    norm_epsilon: float = 1e-5
    norm_placement: Literal["before", "after", "both"] = "before"
    mlp: Literal["gelu", "exact gelu", "swiglu", "geglu"] = "gelu"
    use_parallel_residual: bool = False
    rope_theta: float | None = None
    partial_rotary_factor: float = 1.0
    linear_scaling: float = 1.0
    llama3_scaling: tuple[float, ...] | None = None
    yarn_scaling: tuple[float, ...] | None = None
    no_rope_layers: tuple[int, ...] = ()
    sliding_window: int | None = None
    sliding_layers: tuple[int, ...] = ()
    sliding_rope_theta: float | None = None
    qkv_bias: bool = True
    output_bias: bool = True
    mlp_bias: bool = True
    qk_norm: bool = False
    qk_norm_across_heads: bool = False
    query_pre_attn_scalar: float | None = None
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    embedding_scale: float = 1.0
    tie_embeddings: bool = True
    longrope_scaling: tuple[float, ...] | None = None
    query_position_scaling: tuple[float, int] | None = None
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    expert_layers: tuple[int, ...] = ()
    num_experts: int = 0
    num_experts_per_token: int = 0
    expert_intermediate_size: int = 0
    normalize_expert_coefficients: bool = True
    shared_mlp: Literal["gated", "normalized"] | None = None
    rotated_pair_fraction: float = 1.0
    qkv_projections: Literal["qkv", "qk", "q"] = "qkv"
    value_norm: bool = False
    has_attention_gate: bool = False
    has_output_scale: bool = False
    layer_input_size: int = 0
    recurrent_layers: tuple[int, ...] = ()
    delta_net_sizes: tuple[int, ...] = ()
    layer_overrides: tuple[tuple[tuple[str, Any], ...], ...] = ()
    mesh: Mesh | None = None

    @property
    def is_gated(self) -> bool:
        """Whether the MLP is a gated linear unit."""
        return self.mlp.endswith("glu")

    @property
    def sliding_windows(self) -> tuple[int | None, ...]:
        """Each layer's sliding window, or None."""
        return tuple(self.sliding_window if index in self.sliding_layers else None for index in range(self.num_layers))

    def list_kv_shapes(self) -> list[tuple[int, int] | None]:
        """Return each layer's `num_kv_heads` and `head_dim`, or None if it stores no keys and values."""
        shapes: list[tuple[int, int] | None] = []
        for index in range(self.num_layers):
            config = self.get_block_config(index)
            has_kv = index not in self.recurrent_layers and config.qkv_projections != "q"
            shapes.append((config.num_kv_heads, config.head_dim) if has_kv else None)
        return shapes

    def to_record(self) -> dict[str, Any]:
        """Return the `config` entry of a model's manifest, rage.json, with the field names mapped by `STORED_KEYS`.

        A field at its default is omitted unless it is in `ALWAYS_STORED_KEYS`, so that adding a field does not change
        the record of an existing training run, which must be equal for the run to resume.
        """
        defaults = {field.name: field.default for field in fields(self)}
        return {
            key: getattr(self, name)
            for name, key in STORED_KEYS.items()
            if key in ALWAYS_STORED_KEYS or getattr(self, name) != defaults[name]
        }

    @classmethod
    def from_record(cls, record: dict[str, Any], mesh: Mesh | None = None) -> "DecoderConfig":
        """Return the config for the `config` entry of rage.json, in which JSON has turned tuples into lists."""
        field_names = {key: name for name, key in STORED_KEYS.items()}
        return cls(**{field_names[key]: _convert_lists(value) for key, value in record.items()}, mesh=mesh)

    def get_block_config(self, layer_index: int) -> "DecoderConfig":
        """Return the config of one block: this one with the layer's `layer_overrides` applied."""
        if not self.layer_overrides:
            return self
        return replace(self, **dict(self.layer_overrides[layer_index]), layer_overrides=())

    def get_weight_config(self, path: tuple[str, ...]) -> "DecoderConfig":
        """Return the config of the block that has the weight at key `path` of `Decoder.params`, or else this one."""
        return self.get_block_config(int(path[0].removeprefix("block_"))) if path[0].startswith("block_") else self

    def find_kv_source(self, layer_index: int) -> int:
        """Return the last layer up to `layer_index` that projects keys, and is a sliding layer just if that one is."""
        is_sliding = layer_index in self.sliding_layers
        for index in range(layer_index, -1, -1):
            if (index in self.sliding_layers) == is_sliding and self.get_block_config(index).qkv_projections != "q":
                return index
        raise ValueError(f"layer {layer_index} shares its keys and values, but no earlier layer of its type has any")

    def get_layer_config(self, layer_index: int) -> LayerConfig:
        """Return the hyperparameters of a layer."""
        is_sliding = layer_index in self.sliding_layers
        sliding_window = self.sliding_windows[layer_index]
        rope_index = None
        if self.rope_theta and layer_index not in self.no_rope_layers:
            rope_index = 1 if is_sliding and self.sliding_rope_theta else 0
        return LayerConfig(
            sliding_window, rope_index, layer_index in self.expert_layers, layer_index in self.recurrent_layers
        )

    def compute_inverse_frequencies(self) -> list[np.ndarray]:
        """Return, for each RoPE variant, the radians per position of each pair of head dimensions.

        Entry 0 is for `rope_theta`, with scaling applied. Entry 1 is for `sliding_rope_theta`, if that is set. Scaling
        interpolates each frequency between its unscaled value and that value divided by the scaling factor.
        """
        assert self.rope_theta is not None
        exponents = self._compute_rope_exponents()
        unscaled_frequencies = self.rope_theta**exponents
        factor: Any = np.array(self.longrope_scaling[:-1] if self.longrope_scaling else self.linear_scaling)
        # The interpolation weight of each unscaled frequency. Llama 3 and YaRN leave high frequencies unscaled.
        unscaled_weights = np.zeros(len(exponents))
        if self.llama3_scaling:
            factor, low_freq_factor, high_freq_factor, original_length = self.llama3_scaling
            num_rotations = original_length * unscaled_frequencies / (2 * np.pi)
            unscaled_weights = np.clip((num_rotations - low_freq_factor) / (high_freq_factor - low_freq_factor), 0, 1)
        if self.yarn_scaling:
            factor, ramp_start, ramp_end, _ = self.yarn_scaling
            ramp_length = ramp_end - ramp_start or 1e-3  # Avoids a division by zero, as in transformers.
            unscaled_weights = 1 - np.clip((np.arange(len(exponents)) - ramp_start) / ramp_length, 0, 1)
        frequencies = [unscaled_frequencies * (unscaled_weights + (1 - unscaled_weights) / factor)]
        frequencies[0][int(len(exponents) * self.rotated_pair_fraction) :] = 0
        if self.sliding_rope_theta:
            sliding_config = self.get_block_config(min(self.sliding_layers, default=0))
            frequencies.append(self.sliding_rope_theta ** sliding_config._compute_rope_exponents())
        return [variant.astype(np.float32) for variant in frequencies]

    def _compute_rope_exponents(self) -> np.ndarray:
        """Return the power of the RoPE base that is each pair's unscaled frequency."""
        rotary_dim = int(self.head_dim * self.partial_rotary_factor)
        return -np.arange(0, rotary_dim, 2) / rotary_dim

    def get_rope_attention_factors(self) -> np.ndarray:
        """Return the factor on the cosines and sines of each RoPE variant, [num_ropes], for YaRN and LongRoPE.

        Entry 0 is for `rope_theta`, and entry 1 for the sliding-window layers, if they have a separate RoPE base.
        """
        scaling = self.yarn_scaling or self.longrope_scaling
        attention_factors = [scaling[-1] if scaling else 1.0]
        if self.sliding_rope_theta:
            attention_factors.append(1.0)
        return np.array(attention_factors, np.float32)


def _convert_lists(value: Any) -> Any:
    """Return a JSON value with its lists, at any depth, as tuples."""
    return tuple(map(_convert_lists, value)) if isinstance(value, list) else value
