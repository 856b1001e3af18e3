"""Writes a folder without weights, in a published model's shape, for --load-format dummy.

    python benchmarks/shapes.py qwen3-8b FOLDER

The tokenizer is SmolLM2's, padded with made-up words so that every token id has text to stream.
"""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN3 = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-6,
    "torch_dtype": "bfloat16",
}
QWEN3_MOE = QWEN3 | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
QWEN3_5 = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "num_key_value_heads": 4,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "vocab_size": 248320,
    "max_position_embeddings": 32768,
    "torch_dtype": "bfloat16",
}
QWEN3_5_27B = QWEN3_5 | {
    "linear_num_value_heads": 48,
    "max_position_embeddings": 262144,
    "rope_theta": 1e7,
}
QWEN3_5_MOE = QWEN3_5 | {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
YARN = {"rope_type": "yarn", "original_max_position_embeddings": 4096}
GPT_OSS = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "num_experts_per_tok": 4,
    "vocab_size": 201088,
    "max_position_embeddings": 131072,
    "rope_theta": 150000,
    "rope_scaling": YARN | {"factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
    "rms_norm_eps": 1e-5,
    "torch_dtype": "bfloat16",
    "quantization_config": {"quant_method": "mxfp4"},
}
DEEPSEEK_V2_LITE = {
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
    "vocab_size": 102400,
    "max_position_embeddings": 163840,
    "rope_scaling": YARN | {"factor": 40, "mscale": 0.707, "mscale_all_dim": 0.707},
    "torch_dtype": "bfloat16",
}
BLOCK_FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
ROUTERS = {"modules_to_not_convert": [f"model.layers.{layer}.mlp.gate" for layer in range(48)]}
"""Unless they are listed, vLLM takes the routers to be in FP8 too."""
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {
                "num_bits": 4,
                "type": "int",
                "symmetric": True,
                "strategy": "group",
                "group_size": 128,
            },
        }
    },
    "ignore": ["lm_head", "re:.*mlp.gate$", "re:.*in_proj_[ab]$"],
}
"""These settings say which layers are packed, so vLLM too needs no tensors to tell."""


def sized(family: Mapping[str, object], *sizes: int, **more: object) -> dict[str, Any]:
    keys = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"
    return {**family, **dict(zip(keys, sizes, strict=True)), **more}


def gemma4(*sizes: int, kv_heads: tuple[int, int]) -> dict[str, Any]:
    """The text model alone. `kv_heads` are those of the sliding layers and of the global ones."""
    ropes = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 1e6,
            "partial_rotary_factor": 0.25,
        },
    }
    kinds = ["sliding_attention"] * 5 + ["full_attention"]
    common = {
        "architectures": ["Gemma4ForCausalLM"],
        "model_type": "gemma4_text",
        "layer_types": kinds * (sizes[0] // 6),
        "head_dim": 256,
        "global_head_dim": 512,
        "num_key_value_heads": kv_heads[0],
        "num_global_key_value_heads": kv_heads[1],
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
        "vocab_size": 262144,
        "max_position_embeddings": 262144,
        "rope_parameters": ropes,
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": True,
        "torch_dtype": "bfloat16",
    }
    return sized(common, *sizes)


GEMMA4_SMALL = {
    "attention_k_eq_v": False,
    "sliding_window": 512,
    "num_kv_shared_layers": 18,
    "hidden_size_per_layer_input": 256,
    "max_position_embeddings": 131072,
}
GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}

SHAPES = {
    "qwen3-0.6b": sized(QWEN3, 28, 1024, 3072, 16, tie_word_embeddings=True),
    "qwen3-8b": sized(QWEN3, 36, 4096, 12288, 32),
    "qwen3-8b-fp8": sized(QWEN3, 36, 4096, 12288, 32, quantization_config=BLOCK_FP8),
    "qwen3-8b-int4": sized(QWEN3, 36, 4096, 12288, 32, quantization_config=INT4),
    "qwen3-14b": sized(QWEN3, 40, 5120, 17408, 40),
    "qwen3-30b-a3b": sized(QWEN3_MOE, 48, 2048, 6144, 32),
    "qwen3-30b-a3b-fp8": sized(
        QWEN3_MOE, 48, 2048, 6144, 32, quantization_config=BLOCK_FP8 | ROUTERS
    ),
    "qwen3-30b-a3b-int4": sized(QWEN3_MOE, 48, 2048, 6144, 32, quantization_config=INT4),
    "qwen3.5-9b": sized(QWEN3_5, 32, 4096, 12288, 16),
    "qwen3.5-27b": sized(QWEN3_5_27B, 64, 5120, 17408, 24),
    "qwen3.5-27b-fp8": sized(QWEN3_5_27B, 64, 5120, 17408, 24, quantization_config=BLOCK_FP8),
    "qwen3.5-27b-int4": sized(QWEN3_5_27B, 64, 5120, 17408, 24, quantization_config=INT4),
    "qwen3.5-35b-a3b": sized(QWEN3_5_MOE, 40, 2048, 512, 16),
    "gemma-4-e4b": gemma4(42, 2560, 10240, 8, kv_heads=(2, 2)) | GEMMA4_SMALL,
    "gemma-4-12b": gemma4(48, 3840, 15360, 16, kv_heads=(8, 1)),
    "gemma-4-26b-a4b": gemma4(30, 2816, 2112, 16, kv_heads=(8, 2)) | GEMMA4_EXPERTS,
    "gemma-4-31b": gemma4(60, 5376, 21504, 32, kv_heads=(16, 4)),
    "gpt-oss-20b": sized(GPT_OSS, 24, 2880, 2880, 64, num_local_experts=32),
    "gpt-oss-120b": sized(GPT_OSS, 36, 2880, 2880, 64, num_local_experts=128),
    "deepseek-v2-lite": sized(DEEPSEEK_V2_LITE, 27, 2048, 10944, 16),
}

QWEN_TOKENS = {
    "vision_start_token_id": ("<|vision_start|>", 248053),
    "vision_end_token_id": ("<|vision_end|>", 248054),
    "image_token_id": ("<|image_pad|>", 248056),
    "video_token_id": ("<|video_pad|>", 248057),
}
QWEN_PROCESSOR = {
    "processor_class": "Qwen3VLProcessor",
    "size": {"shortest_edge": 65536, "longest_edge": 16777216},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
IMAGE_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WITH_TOWERS = {"qwen3.5-9b-vision": "qwen3.5-9b"}
"""Each has its text model's shape, Qwen3.5's tower, and the files of its image processor."""


def eagle3_for(target: str) -> dict[str, Any]:
    shared = (
        "hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim vocab_size "
        "max_position_embeddings rope_theta rms_norm_eps"
    )
    return {key: SHAPES[target].get(key) for key in shared.split()} | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "draft_vocab_size": 32000,
    }


def dflash_for(
    target: str, layers: int, mlp_width: int, block: int, taps: list[int], mask: int, **more: object
) -> dict[str, Any]:
    config = SHAPES[target]
    shared = (
        "hidden_size num_attention_heads num_key_value_heads head_dim vocab_size "
        "max_position_embeddings rope_theta rope_scaling rms_norm_eps"
    )
    return {key: config.get(key) for key in shared.split()} | {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "num_hidden_layers": layers,
        "intermediate_size": mlp_width,
        "block_size": block,
        "num_target_layers": config["num_hidden_layers"],
        "dflash_config": {"target_layer_ids": taps, "mask_token_id": mask},
        **more,
    }


DRAFTS = {
    "qwen3-8b-eagle3": eagle3_for("qwen3-8b"),
    "qwen3-8b-dflash": dflash_for("qwen3-8b", 5, 12288, 16, [1, 9, 17, 25, 33], 151669),
    # The layers are those of gpt-oss-120b's draft.
    "gpt-oss-20b-dflash": dflash_for(
        "gpt-oss-20b", 8, 7680, 10, [1, 6, 11, 16, 21], 200000, attention_bias=True
    ),
}


def write_shape(shape: str, folder: Path) -> None:
    if shape in WITH_TOWERS:
        files = _with_tower(_model_files(SHAPES[WITH_TOWERS[shape]]))
    else:
        files = {"config.json": DRAFTS[shape]} if shape in DRAFTS else _model_files(SHAPES[shape])
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def _model_files(config: dict[str, Any]) -> dict[str, Any]:
    files = {
        name: json.loads(Path(hf_hub_download(TOKENIZER, name)).read_bytes())
        for name in ("tokenizer.json", "tokenizer_config.json")
    }
    words = files["tokenizer.json"]["model"]["vocab"]
    words |= {f"Ġword{token}": token for token in range(len(words), config["vocab_size"])}
    return files | {"config.json": config}


def _with_tower(files: dict[str, Any]) -> dict[str, Any]:
    text = {key: value for key, value in files["config.json"].items() if key != "architectures"}
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    text["rope_parameters"] = rope | {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
    sizes = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
    config = {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "torch_dtype": text["torch_dtype"],
        "text_config": text,
        "vision_config": sizes | {"out_hidden_size": text["hidden_size"]},
    }
    config["vision_config"]["deepstack_visual_indexes"] = []
    tokenizer, settings = files["tokenizer.json"], files["tokenizer_config.json"]
    words = tokenizer["model"]["vocab"]
    for key, (content, token) in QWEN_TOKENS.items():
        config[key] = words[content] = words.pop(f"Ġword{token}")
        added = settings["added_tokens_decoder"]["0"] | {"content": content}
        settings["added_tokens_decoder"][str(token)] = added  # transformers reads only this one
        tokenizer["added_tokens"].append(added | {"id": token})
    settings["chat_template"] = IMAGE_TEMPLATE
    return files | {
        "config.json": config,
        "preprocessor_config.json": QWEN_PROCESSOR
        | {"image_processor_type": "Qwen2VLImageProcessorFast"},
        "video_preprocessor_config.json": QWEN_PROCESSOR
        | {"video_processor_type": "Qwen3VLVideoProcessor"},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=[*SHAPES, *WITH_TOWERS, *DRAFTS])
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    write_shape(arguments.shape, arguments.folder)


if __name__ == "__main__":
    main()
