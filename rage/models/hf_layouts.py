"""The names and layouts of the tensors in each family of transformers checkpoints."""

from collections.abc import Container, Mapping
from types import MappingProxyType
from typing import NamedTuple

from rage.models.config import DecoderConfig

HEAD_TENSOR_NAME = "lm_head.weight"


class TensorLayout(NamedTuple):
    """How a model family stores its weights.

    Attributes:
        base_model_prefix: Precedes the tensor names in some checkpoints, and is absent in others.
        layers_name: The name of the module list that holds the blocks.
        module_names: For each module of `Decoder`, the checkpoint's modules whose weights are concatenated to form it.
            Names with "{expert}" are repeated for each expert.
        is_transposed: Whether linear weights are stored as [in_features, out_features].
        buffer_suffixes: The name suffixes of stored tensors that are not weights.
        parameter_names: The full tensor name of each parameter that is not the weight or bias of a module. One that
            is also in `module_names` may be stored in either form.
        is_qkv_interleaved: Whether the fused QKV weight is stored head by head: q0 k0 v0 q1 k1 v1.
        stored_head_name: The name of the LM head's weight in a checkpoint.
    """

    base_model_prefix: str
    layers_name: str
    module_names: dict[str, tuple[str, ...]]
    is_transposed: bool
    buffer_suffixes: tuple[str, ...]
    parameter_names: Mapping[str, str] = MappingProxyType({})
    is_qkv_interleaved: bool = False
    stored_head_name: str = HEAD_TENSOR_NAME

    @property
    def embedding_tensor_name(self) -> str:
        """The checkpoint's name for the token embedding matrix, without the base model prefix, such as "wte.weight"."""
        return f"{self.module_names['embedding'][0]}.weight"

    def normalize_name(self, name: str) -> str:
        """Return a tensor name without the multimodal and base model prefixes, and with the head as `lm_head`."""
        name = name.replace("language_model.", "").removeprefix(self.base_model_prefix)
        return name.replace("embed_out.", "lm_head.")

    def restore_name(self, name: str) -> str:
        """Invert `normalize_name`: return the name of a tensor in the checkpoint of a text-only causal LM."""
        return self.stored_head_name if name == HEAD_TENSOR_NAME else self.base_model_prefix + name

    def get_tensor_names(
        self, path: tuple[str, ...], config: DecoderConfig, stored_names: Container[str] = ()
    ) -> list[str]:
        """Return the normalized names of the tensors that form the weight at key `path` of `Decoder.params`.

        For Llama, ("block_0", "down", "weight") gives ["layers.0.mlp.down_proj.weight"]. Where a weight has two
        forms, `stored_names` selects the one that the checkpoint has.
        """
        config = config.get_weight_config(path)
        layer_prefix = ""
        if path[0].startswith("block_"):
            layer_prefix = f"{self.layers_name}.{path[0].removeprefix('block_')}."
            path = path[1:]
        if path[0] in self.parameter_names:
            tensor_name = layer_prefix + self.parameter_names[path[0]]
            if path[0] not in self.module_names or tensor_name in stored_names:
                return [tensor_name]
        module_names = self.module_names[path[0]]
        if path[0] == "qkv":
            module_names = module_names[: len(config.qkv_projections)]
        if "{expert}" in module_names[0]:
            module_names = tuple(
                name.format(expert=index) for index in range(config.num_experts) for name in module_names
            )
        suffix = "bias" if path[-1] == "bias" else "weight"
        return [f"{layer_prefix}{module_name}.{suffix}" for module_name in module_names]

    def extend(self, parameter_names: Mapping[str, str] | None = None, **modules: tuple[str, ...]) -> "TensorLayout":
        """Return this layout with additional or replaced entries in `parameter_names` and `module_names`."""
        return self._replace(
            module_names=self.module_names | modules,
            parameter_names={**self.parameter_names, **(parameter_names or {})},
        )


GPT2_LAYOUT = TensorLayout(
    base_model_prefix="transformer.",
    layers_name="h",
    module_names={
        "embedding": ("wte",),
        "positions": ("wpe",),
        "head": ("lm_head",),
        "final_norm": ("ln_f",),
        "attention_norm": ("ln_1",),
        "qkv": ("attn.c_attn",),
        "output": ("attn.c_proj",),
        "mlp_norm": ("ln_2",),
        "up": ("mlp.c_fc",),
        "down": ("mlp.c_proj",),
    },
    is_transposed=True,
    buffer_suffixes=(".attn.bias", ".attn.masked_bias"),
)
LLAMA_LAYOUT = TensorLayout(
    base_model_prefix="model.",
    layers_name="layers",
    module_names={
        "embedding": ("embed_tokens",),
        "head": ("lm_head",),
        "final_norm": ("norm",),
        "attention_norm": ("input_layernorm",),
        "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "query_norm": ("self_attn.q_norm",),
        "key_norm": ("self_attn.k_norm",),
        "output": ("self_attn.o_proj",),
        "mlp_norm": ("post_attention_layernorm",),
        "up": ("mlp.gate_proj", "mlp.up_proj"),
        "down": ("mlp.down_proj",),
    },
    is_transposed=False,
    buffer_suffixes=(".rotary_emb.inv_freq",),
)
OLMO2_LAYOUT = LLAMA_LAYOUT.extend(
    attention_output_norm=("post_attention_layernorm",), mlp_output_norm=("post_feedforward_layernorm",)
)
GEMMA_LAYOUT = OLMO2_LAYOUT.extend(mlp_norm=("pre_feedforward_layernorm",))
PHI3_LAYOUT = LLAMA_LAYOUT.extend(qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",))
# Checkpoints store each expert separately, or a layer's experts stacked as in the modules of transformers 5.
QWEN_MOE_LAYOUT = LLAMA_LAYOUT.extend(
    {"router": "mlp.gate.weight", "experts_up": "mlp.experts.gate_up_proj", "experts_down": "mlp.experts.down_proj"},
    experts_up=("mlp.experts.{expert}.gate_proj", "mlp.experts.{expert}.up_proj"),
    experts_down=("mlp.experts.{expert}.down_proj",),
)
MIXTRAL_LAYOUT = QWEN_MOE_LAYOUT.extend(
    router=("block_sparse_moe.gate",),
    experts_up=("block_sparse_moe.experts.{expert}.w1", "block_sparse_moe.experts.{expert}.w3"),
    experts_down=("block_sparse_moe.experts.{expert}.w2",),
)
QWEN3_5_LAYOUT = LLAMA_LAYOUT.extend(
    {"delta_log_rates": "linear_attn.A_log", "delta_step_bias": "linear_attn.dt_bias"},
    delta_input=tuple(f"linear_attn.in_proj_{name}" for name in ("qkv", "b", "a", "z")),
    delta_kernel=("linear_attn.conv1d",),
    delta_norm=("linear_attn.norm",),
    delta_output=("linear_attn.out_proj",),
)
QWEN3_5_MOE_LAYOUT = QWEN_MOE_LAYOUT.extend(QWEN3_5_LAYOUT.parameter_names, **QWEN3_5_LAYOUT.module_names).extend(
    up=("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
    down=("mlp.shared_expert.down_proj",),
    shared_mlp_gate=("mlp.shared_expert_gate",),
)
GEMMA4_LAYOUT = GEMMA_LAYOUT.extend(
    {
        "output_scale": "layer_scalar",
        "router_norm": "router.scale",
        "expert_scales": "router.per_expert_scale",
        "experts_up": "experts.gate_up_proj",
        "experts_down": "experts.down_proj",
    },
    router=("router.proj",),
    experts_norm=("pre_feedforward_layernorm_2",),
    shared_mlp_output_norm=("post_feedforward_layernorm_1",),
    experts_output_norm=("post_feedforward_layernorm_2",),
    layer_embedding=("embed_tokens_per_layer",),
    layer_projection=("per_layer_model_projection",),
    layer_projection_norm=("per_layer_projection_norm",),
    layer_input_gate=("per_layer_input_gate",),
    layer_input_projection=("per_layer_projection",),
    layer_input_norm=("post_per_layer_input_norm",),
)
GPT_NEOX_LAYOUT = TensorLayout(
    base_model_prefix="gpt_neox.",
    layers_name="layers",
    module_names={
        **LLAMA_LAYOUT.module_names,
        "embedding": ("embed_in",),
        "final_norm": ("final_layer_norm",),
        "qkv": ("attention.query_key_value",),
        "output": ("attention.dense",),
        "up": ("mlp.dense_h_to_4h",),
        "down": ("mlp.dense_4h_to_h",),
    },
    is_transposed=False,
    buffer_suffixes=(".attention.bias", ".attention.masked_bias", ".rotary_emb.inv_freq"),
    is_qkv_interleaved=True,
    stored_head_name="embed_out.weight",
)
