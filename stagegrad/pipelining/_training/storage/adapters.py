"""PEFT's adapters: their names, their first values and their files."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stagegrad.pipelining._training.storage.names import plain, tensors_of
from stagegrad.pipelining._training.storage.skeleton import Skeleton
from stagegrad.pipelining._training.storage.uncut import UncutState

# The settings that change what an adapter's weights mean, and that their shapes do not show.
_MEANING = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora")


def _layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield the modules that PEFT has put in place of the model's."""
    if "peft" in sys.modules:
        from peft.tuners.tuners_utils import BaseTunerLayer
        from peft.utils.other import AuxiliaryTrainingWrapper

        for path, module in model.named_modules(remove_duplicate=False):
            if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
                yield plain(path), module


def settings_of(model: nn.Module) -> dict[str, Any]:
    """Return the config of each adapter."""
    return next(filter(None, (vars(part).get("peft_config") for part in model.modules())), {})


def original_names(model: nn.Module) -> dict[str, str | None]:
    """Return the name that each tensor had before PEFT came, or None for an adapter's.

    A module in `modules_to_save` is a copy, so its tensors have the original's names.
    """
    layers = dict(_layers(model))

    def original(name: str) -> str | None:
        parts, kept, index = name.split("."), [], 0
        while index < len(parts):
            if ".".join(parts[:index]) not in layers:
                kept.append(parts[index])
            elif parts[index] == "modules_to_save":
                index += 1
            elif parts[index] not in ("base_layer", "original_module", "token_adapter"):
                return None
            index += 1
        return ".".join(kept)

    return {name: original(name) for name in tensors_of(model)}


def _is_restartable(layer: Any) -> bool:
    return any(hasattr(type(layer), f"reset_{kind}_parameters") for kind in ("lora", "ia3"))


def new_names(model: nn.Module) -> list[str]:
    """Return the tensors of the adapters that `initialise_adapter` can start."""
    paths = tuple(f"{path}." for path, layer in _layers(model) if _is_restartable(layer))
    originals = original_names(model) if paths else {}
    return [name for name, old in originals.items() if old is None and name.startswith(paths)]


def initialise_adapter(layer: Any, settings: dict[str, Any]) -> None:
    """Give a layer's adapters their first values, as their configs ask."""
    if not _is_restartable(layer):
        return
    for name, config in settings.items():
        if name in getattr(layer, "ia3_l", ()):
            if config.init_ia3_weights:
                layer.reset_ia3_parameters(name)
            else:
                nn.init.normal_(layer.ia3_l[name])
        elif name in getattr(layer, "r", ()) and config.peft_type == "LORA":
            if (method := config.init_lora_weights) not in (True, False, "gaussian"):
                raise ValueError(
                    f"init_lora_weights={method!r} needs the base model's values, which it does "
                    "not have on the meta device. Load the model before adding the adapter."
                )
            for table in (layer.lora_A, layer.lora_B):
                if name in table:
                    table[name].reset_parameters()
            layer.reset_lora_parameters(name, method or name in layer.lora_embedding_A)
        elif name in getattr(layer, "r", ()):
            layer.reset_lora_parameters(name, True)


def magnitudes(model: nn.Module) -> dict[str, tuple[str, Callable[[Tensor], Tensor]]]:
    """Return, for each magnitude of a new DoRA adapter, its base weight and how it follows."""
    found, settings = {}, settings_of(model)
    for path, layer in _layers(model):
        for name, part in dict(getattr(layer, "lora_magnitude_vector", {})).items():
            if name in layer.lora_A and part.weight.dim() == 1 and settings[name].init_lora_weights:
                dim = 0 if layer.fan_in_fan_out else 1
                found[f"{path}.lora_magnitude_vector.{name}.weight"] = (
                    f"{path}.base_layer.weight",
                    lambda weight, dim=dim: torch.linalg.vector_norm(weight.float(), dim=dim),
                )
    return found  # type: ignore[return-value]


def read_adapter(skeleton: Skeleton, source: str, options: dict[str, Any]) -> dict[str, Tensor]:
    """Return a saved adapter's tensors, under the names that the active adapter's have."""
    settings = settings_of(skeleton.root)
    if not settings:
        raise ValueError(
            f"{source} holds a PEFT adapter, and the model has none. Call get_peft_model() with "
            "its config before building the Pipeline, and load the base model and then the adapter."
        )
    import peft

    active = skeleton.root.active_adapters
    name = (active() if callable(active) else active)[0]
    saved = peft.PeftConfig.from_pretrained(source, **options)
    for field in _MEANING:
        if (old := getattr(saved, field, None)) != (new := getattr(settings[name], field, None)):
            raise ValueError(f"The adapter in {source} has {field}={old}, and the model's {new}.")

    found: dict[str, Tensor] = {}

    def take(module: nn.Module, state: dict[str, Tensor], *_: Any) -> None:
        found.update({plain(key): value for key, value in state.items()})
        state.clear()

    # PEFT renames the tensors only on their way into a model.
    with skeleton.root.register_load_state_dict_pre_hook(take):
        weights = peft.load_peft_weights(source, "cpu", **options)
        peft.set_peft_model_state_dict(skeleton.root, weights, name)
    return found


def write_adapters(skeleton: Skeleton, state: UncutState, draft: Path) -> None:
    """Write the adapters as PEFT does. They are small, so the leader collects them."""
    root = skeleton.root
    with state.grid.together():
        import peft

        settings, originals = settings_of(root), original_names(root)
        chosen = {  # an embedding may be among them
            id(value)
            for name in settings
            for value in peft.get_peft_model_state_dict(root, dict(state.outline), name).values()
        }
        names = [
            name
            for name, value in state.outline.items()
            if id(value) in chosen or originals.get(name, name) is None
        ]
    values = state.outline | state.collect((name, 0) for name in names)
    with state.grid.together():
        if state.grid.is_leader:
            # An adapter that was put into the model itself is saved as if it had been wrapped.
            if root is skeleton.base:
                _write_injected(root, values, draft)
            else:
                wrapper = next(one for one in root.modules() if isinstance(one, peft.PeftModel))
                wrapper.save_pretrained(str(draft), state_dict=values)


def _write_injected(model: Any, values: dict[str, Any], draft: Path) -> None:
    import peft
    from safetensors.torch import save_file

    for name, config in settings_of(model).items():
        folder = draft / name if len(settings_of(model)) > 1 and name != "default" else draft
        config.save_pretrained(str(folder))
        saved = peft.get_peft_model_state_dict(model, values, name)
        tensors = {
            f"base_model.model.{key}": one.contiguous().clone() for key, one in saved.items()
        }
        save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
