"""The settings of the models that make_tiny_families.py makes."""

from typing import Any

import make_tiny_llama as llama
import random_qrwkv
from tiny_mixtures import EXPERTS

# As in real models, there are spare rows, where transformers may add tokens of its own.
VOCAB, GEMMA_VOCAB = llama.VOCAB + 16, 384

COMMON = {
    "vocab_size": VOCAB,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}
GEMMA_TEXT = COMMON | {
    "vocab_size": GEMMA_VOCAB,
    "hidden_size": 32,
    "head_dim": 256,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "sliding_window": 100,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 2e4},
    },
}
QWEN35_ROPE: dict[str, Any] = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.25,
    "mrope_section": [6, 5, 5],
    "mrope_interleaved": True,
}
QWEN35_TEXT = COMMON | {
    "hidden_size": 32,
    "head_dim": 128,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "rope_parameters": QWEN35_ROPE,
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
QWEN35_VISION = VISION | {
    "depth": 1,
    "num_heads": 1,
    "out_hidden_size": 32,
    "num_position_embeddings": 4,
}
# The converter drops Granite's head size, so its one head has the model's width. The epsilon is
# large enough to show whether the residual scale reaches it.
GRANITE = COMMON | {
    "hidden_size": 64,
    "num_attention_heads": 1,
    "rms_norm_eps": 0.25,
    "embedding_multiplier": 1.5,
    "attention_multiplier": 0.17,
    "residual_multiplier": 0.6,
    "logits_scaling": 3.0,
}
MIXTURE = COMMON | {"hidden_size": 32, "head_dim": 64, "num_experts_per_tok": 2}
# The tests' positions reach three times the original context.
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}

GEMMA4_KINDS = ["sliding_attention", "full_attention"]
# The cap is low enough to bend the logits.
GEMMA4 = COMMON | {
    "vocab_size": GEMMA_VOCAB,
    "hidden_size": 32,
    "head_dim": 64,
    "global_head_dim": 128,
    "layer_types": GEMMA4_KINDS,
    "sliding_window": 100,
    "final_logit_softcapping": 3.0,
}

# By folder: the class in transformers, and its settings. Some are saved as their makers save them,
# with a part for images.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "mistral": (
        "MistralForCausalLM",
        COMMON
        | {
            "hidden_size": 32,
            "head_dim": 64,
            "sliding_window": None,
            "tie_word_embeddings": False,
        },
    ),
    "qwen2": ("Qwen2ForCausalLM", COMMON | {"hidden_size": 128, "rope_theta": 1e6}),
    "qwen3": ("Qwen3ForCausalLM", COMMON | {"hidden_size": 32, "head_dim": 128}),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": GEMMA_TEXT,
            "vision_config": VISION
            | {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 4},
            "mm_tokens_per_image": 1,
        },
    ),
    "qwen35": (
        "Qwen3_5ForConditionalGeneration",
        {
            "text_config": QWEN35_TEXT,
            "vision_config": QWEN35_VISION,
            "tie_word_embeddings": True,
        },
    ),
    "granite": ("GraniteForCausalLM", GRANITE),
    "granitemoe": (
        "GraniteMoeSharedForCausalLM",
        GRANITE
        | {
            "num_local_experts": EXPERTS,
            "num_experts_per_tok": 3,
            "shared_intermediate_size": 64,
        },
    ),
    "mixtral": ("MixtralForCausalLM", MIXTURE | {"num_local_experts": EXPERTS}),
    "qwen3moe": (
        "Qwen3MoeForCausalLM",
        MIXTURE
        | {
            "num_experts": EXPERTS,
            "intermediate_size": 96,
            "moe_intermediate_size": 32,
            "norm_topk_prob": True,
            "max_position_embeddings": 128,
            "rope_parameters": YARN | {"rope_theta": 1e4},
        },
    ),
    "qwen35moe": (
        "Qwen3_5MoeForConditionalGeneration",
        {
            "text_config": {
                key: value
                for key, value in QWEN35_TEXT.items()
                if key != "intermediate_size"
            }
            | {
                "num_hidden_layers": 2,
                "layer_types": ["linear_attention", "full_attention"],
                "linear_num_key_heads": 1,
                "linear_num_value_heads": 2,
                "num_experts": EXPERTS,
                "num_experts_per_tok": 2,
                "moe_intermediate_size": 32,
                "shared_expert_intermediate_size": 64,
                "rope_parameters": QWEN35_ROPE | YARN,
            },
            "vision_config": QWEN35_VISION,
            "tie_word_embeddings": True,
        },
    ),
    # A token sees 12 blocks, of up to 105.
    "qwen4": (
        "Qwen4ExpForConditionalGeneration",
        {
            "text_config": {
                key: value
                for key, value in QWEN35_TEXT.items()
                if key != "intermediate_size"
            }
            | {
                "linear_num_key_heads": 1,
                "linear_num_value_heads": 2,
                "num_experts": EXPERTS,
                "num_experts_per_tok": 2,
                "moe_intermediate_size": 32,
                "shared_expert_intermediate_size": 32,
                "rope_parameters": QWEN35_ROPE | YARN,
                "output_gate_type": "sigmoid",
                "hc_lowrank": 8,
                "indexer_n_heads": 3,
                "indexer_kv_heads": 1,
                "indexer_head_dim": 64,
                "indexer_budget": 48,
                "indexer_compress_ratio": 4,
                "ple_layer_ids": [3],
                "heads_per_ngram": 2,
                "ngram_vocab_size_base": 200,
                "split_ngram_parts": 2,
                "eos_token_id": llama.SPECIAL.index(llama.EOS),
            },
            "vision_config": QWEN35_VISION,
            "tie_word_embeddings": True,
        },
    ),
    "gpt-oss": (
        "GptOssForCausalLM",
        MIXTURE
        | {
            "hidden_size": 64,
            "num_local_experts": EXPERTS,
            "sliding_window": 100,
            "tie_word_embeddings": False,
            "rope_parameters": YARN | {"rope_theta": 1e4, "truncate": False},
        },
    ),
    "smollm3": (
        "SmolLM3ForCausalLM",
        COMMON
        | {
            "hidden_size": 32,
            "head_dim": 64,
            "num_hidden_layers": 5,
            "pad_token_id": None,
        },
    ),
    "mistral3": (
        "Mistral3ForConditionalGeneration",
        {
            "text_config": COMMON
            | {
                "model_type": "ministral3",
                "hidden_size": 32,
                "head_dim": 64,
                "max_position_embeddings": 512,
                "rope_parameters": YARN
                | {
                    "rope_theta": 1e4,
                    "mscale": 1.0,
                    "mscale_all_dim": 0.5,
                    "llama_4_scaling_beta": 0.3,
                },
            },
            "vision_config": VISION
            | {
                "model_type": "pixtral",
                "num_hidden_layers": 1,
                "num_attention_heads": 1,
                "image_size": 4,
            },
        },
    ),
    "lfm2": (
        "Lfm2ForCausalLM",
        COMMON
        | {
            "hidden_size": 64,
            "intermediate_size": 40,
            "block_multiple_of": 32,
            "num_hidden_layers": 3,
            "layer_types": ["conv", "full_attention", "conv"],
        },
    ),
    "muse-glimmer": (
        "MuseGlimmerForConditionalGeneration",
        {
            "text_config": COMMON
            | {
                "hidden_size": 32,
                "head_dim": 64,
                "sliding_window": 100,
                "tie_word_embeddings": False,
                "qk_scale_factor": 1.7,
                "output_multiplier": 2.0,
                "final_logit_softcapping": 3.0,
                "rms_norm_eps": 0.1,
            },
            "vision_config": VISION
            | {"num_hidden_layers": 1, "num_attention_heads": 1},
            "out_hidden_size": 8,
            "projector_hidden_size": 8,
        },
    ),
    "gemma4": (
        "Gemma4UnifiedForConditionalGeneration",
        {
            "text_config": GEMMA4
            | {
                "global_head_dim": 512,
                "num_key_value_heads": 2,
                "num_global_key_value_heads": 1,
                "attention_k_eq_v": True,
                # The converter looks for it, as Google's files have it.
                "moe_intermediate_size": None,
            }
        },
    ),
    "gemma4-moe": (
        "Gemma4ForCausalLM",
        GEMMA4
        | {
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "num_experts": EXPERTS,
            "top_k_experts": 2,
            "moe_intermediate_size": 64,
        },
    ),
    "gemma4-e": (
        "Gemma4ForConditionalGeneration",
        {
            "text_config": GEMMA4
            | {
                "num_hidden_layers": 5,
                "layer_types": ["sliding_attention"] + 2 * GEMMA4_KINDS,
                "num_kv_shared_layers": 2,
                "use_double_wide_mlp": True,
                "hidden_size_per_layer_input": 16,
                "vocab_size_per_layer_input": GEMMA_VOCAB,
            }
        },
    ),
}
# Files come in several layouts, so each family has another. These are the converter's flags.
CONVERTER_FLAGS = {
    "qwen35": ["--no-mtp"],
    "granite": ["--fuse-qkv"],
    "qwen35moe": ["--no-mtp", "--fuse-gate-up-exps", "--fuse-qkv"],
    "gpt-oss": ["--fuse-qkv"],
}
QRWKV_SHAPES = {
    "rwkv6qwen2": random_qrwkv.Shape(2, 2, 1, 64, 32, 64, 8, 16),
    # A head size that no GPU kernel takes, and enough heads to show which share their keys.
    "rwkv6qwen2-16": random_qrwkv.Shape(2, 4, 2, 16, 32, 64, 4, 8),
}
