"""Builds a tiny model of a `transformers` architecture, and batches with its labels."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers

WORDS, WIDTH, SIDE = 128, 32, 32
_MOST_PARAMETERS = 25_000_000
# Each kind of task, with its table in `transformers`. An architecture goes by the first it has.
TASKS = {
    "vision-language": "IMAGE_TEXT_TO_TEXT",
    "speech-to-text": "SPEECH_SEQ_2_SEQ",
    "sequence-to-sequence": "SEQ_TO_SEQ_CAUSAL_LM",
    "causal": "CAUSAL_LM",
    "audio": "AUDIO_CLASSIFICATION",
    "image": "IMAGE_CLASSIFICATION",
    "classification": "SEQUENCE_CLASSIFICATION",
}
_LAYERS = r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(en|de)coder_layers|depth"
_SIZES = {
    _LAYERS: 4,
    r"\w*vocab_size\w*": WORDS,
    r"(\w+_)?hidden_(size|dim)|d_model|n_embd|(\w+_)?embed(ding)?_(dim|size)|dim|emb_dim": WIDTH,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size)\w*|d_ff|dff|n_inner|d_inner|mlp_dim": WIDTH,
    r"word_embed_proj_dim|projection_dim|lru_width|output_dim|out_hidden_size": WIDTH,
    r"(\w+_)?(attention_heads|num_heads|n_heads?|key_value_heads|kv_heads)": 2,
    r"(\w+_)?head_dim|d_kv|d_head|kv_channels|attention_head_size": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"\w+_lora_rank|(ssm_)?state_size|mamba_d_state|(mamba_)?chunk_size": 8,
    r"(num|n|moe_num)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok|moe_topk|moe_k|top_k_experts": 2,
    r"n_groups?|topk_group|first_k_dense_replace|mamba_n_groups": 1,
    r"mamba_n_heads|mamba_num_heads": 4,
    r"mamba_d_head|mamba_d_ssm": 16,
    r"num_kv_shared_layers": 2,
    r"max_position_embeddings|n_positions|max_seq_len": 128,
    r"num_query_tokens|mm_tokens_per_image|image_seq_length": 4,
    r"image_size": SIDE,
    r"patch_size": 8,
}


def architectures() -> dict[str, tuple[str, str]]:
    """Return the task and the class's name for each type of model."""
    found: dict[str, tuple[str, str]] = {}
    auto: Any = transformers.models.auto.modeling_auto
    for task, table in TASKS.items():
        for kind, name in getattr(auto, f"MODEL_FOR_{table}_MAPPING_NAMES").items():
            found.setdefault(kind, (task, name if isinstance(name, str) else name[0]))
    return found


def _shrunk(settings: dict[str, Any], only: str, is_causal: bool = False) -> dict[str, Any]:
    layers = {v for k, v in settings.items() if re.fullmatch(_LAYERS, k) and isinstance(v, int)}
    found: dict[str, Any] = {}
    for name, value in settings.items():
        sizes = [size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)]
        if name == "mrope_section":
            value = [2, 3, 3] if settings.get("partial_rotary_factor", 1) == 1 else [2, 1, 1]
        elif name in ("per_layer_config", "out_features", "out_indices", "stage_names"):
            continue
        elif value is None and sizes and only == ".*" and re.search("head|experts|vocab", name):
            value = sizes[-1]
        elif name in ("hidden_sizes", "num_heads") and isinstance(value, list | tuple):
            value = [2 if name == "num_heads" else WIDTH * (n + 1) for n in range(len(value))]
        elif name == "num_heads" and "expand" in settings:  # a state-space model's
            value = 4
        elif isinstance(value, dict) and all(isinstance(key, str) for key in value):
            value = _shrunk(value, only)
        elif re.search(r"token_(id|index)$|^(bos|eos|pad|unk|mask)_index$", name):
            value = value and 3 + sum(name.encode()) % 29 if isinstance(value, int) else None
            value = 0 if "pad" in name else 1 if "start" in name else value
        elif name == "depths" and isinstance(value, list | tuple):
            value = [min(depth, 2) for depth in value]
        elif isinstance(value, list | tuple) and len(value) in layers and len(value) > 4:
            other = next((one for one in value if one != value[0]), value[0])
            value = [value[0], other] * 2
        elif type(value) is int and sizes and re.fullmatch(only, name):
            value = min(value, sizes[-1])
        elif name == "output_router_logits":
            value = only == ".*"
        elif name == "is_decoder":
            value = value or is_causal
        found[name] = value
    return found


def models(kind: str, errors: list[Exception]) -> Iterator[Any]:
    """Yield ever larger models of an architecture, since not every size can be changed alone."""
    task, class_name = architectures()[kind]
    model_class = getattr(transformers, class_name)
    for only in (".*", r"(?!.*(head|image|patch|rotary)).*", rf"{_LAYERS}|.*(vocab|experts).*"):
        try:
            settings = _shrunk(model_class.config_class().to_dict(), only, task == "causal")
            config = model_class.config_class.from_dict(settings)
            for one in (config, *filter(None, map(vars(config).get, config.sub_configs))):
                for name, token in {"decoder_start_token_id": 1, "pad_token_id": 0}.items():
                    if getattr(one, name, None) is None:
                        setattr(one, name, token)
            with torch.device("meta"):
                size = sum(weight.numel() for weight in model_class(config).parameters())
            if size <= _MOST_PARAMETERS:
                torch.manual_seed(0)
                yield model_class(config).train()
        except Exception as error:
            errors.append(error)


def batches(model: Any, task: str, length: int) -> Iterator[dict[str, Any]]:
    """Yield the batches that a model of this task might take."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    tokens = torch.randint(40, WORDS - 8, (2, length))
    mask, classes = torch.ones_like(tokens), torch.tensor([0, 1])
    mask[1, -2:] = 0
    text: dict[str, Any] = {"input_ids": tokens, "attention_mask": mask, "labels": tokens}
    text |= {"use_cache": False} if "use_cache" in takes else {}
    if task == "vision-language":
        yield from _with_images(config, text, takes)
    elif task == "image":
        side = getattr(config, "image_size", SIDE)
        sides = side if isinstance(side, list | tuple) else (side, side)
        for size in ([min(one, 2 * SIDE) for one in sides[-2:]], sides[-2:]):
            yield {"pixel_values": torch.randn(2, 3, *size), "labels": classes}
    elif task in ("audio", "speech-to-text"):
        labels = {"labels": classes if task == "audio" else tokens[:, :6].clone()}
        bins = getattr(config, "num_mel_bins", 80)
        frames = 2 * getattr(config, "max_source_positions", 32)
        shapes = (
            (400 * length,),
            (bins, frames),
            (8 * length, bins),
            (8 * length, 160),
            (1024, bins),
        )
        yield from ({model.main_input_name: torch.randn(2, *shape)} | labels for shape in shapes)
        if "input_ids" in takes:
            yield text
    else:
        yield text | ({"labels": classes} if task == "classification" else {})


def _with_images(config: Any, text: dict[str, Any], takes: Any) -> Iterator[dict[str, Any]]:
    vision = getattr(config, "vision_config", config)
    side, patch = getattr(vision, "image_size", SIDE), getattr(vision, "patch_size", 8)
    side, patch = (one if isinstance(one, int) else one[0] for one in (side, patch))
    images: dict[str, Any] = {"pixel_values": torch.randn(2, 3, side, side)}
    if "image_grid_thw" in takes:
        width = 3 * patch**2 * getattr(vision, "temporal_patch_size", 1)
        images = {
            "pixel_values": torch.randn(32, width),
            "image_grid_thw": torch.tensor([[1, 4, 4]] * 2),
        }
    if "qformer_input_ids" in takes:
        images["qformer_input_ids"] = text["input_ids"]
    image_token = getattr(config, "image_token_id", None) or 0
    pixels = images["pixel_values"]
    forms = [{}, {"pixel_values": pixels[:, None]}]
    forms += [{"image_sizes": torch.tensor([[side, side]] * 2)}] * ("image_sizes" in takes)
    for form in forms:
        for count in (4, 16, 1, 8, 17):
            tokens = torch.cat([torch.full((2, count), image_token), text["input_ids"]], 1)
            more = {
                "input_ids": tokens,
                "attention_mask": torch.ones_like(tokens),
                "labels": tokens,
            }
            for name in {"mm_token_type_ids", "token_type_ids"} & takes.keys():
                more[name] = (tokens == image_token).long()
            yield text | images | more | form
    yield text
