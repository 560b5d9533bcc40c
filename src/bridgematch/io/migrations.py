"""Every migration from an older stored format: model files, checkpoints and run configs.

Each function takes plain values and tensors as any release wrote them, and returns them in the
current format. Input that is current already passes through unchanged.
"""

from typing import Any

import torch
from torch import Tensor

# Format 1 read data with rules that were later corrected. Its runs keep the samples that they had.
_TABLE_SETTINGS_AT_FORMAT_1 = {"keep_wild_rows": True, "keep_summaries": True}
_DATA_SETTINGS_AT_FORMAT_1 = {
    "files": _TABLE_SETTINGS_AT_FORMAT_1,
    "table": _TABLE_SETTINGS_AT_FORMAT_1,
    "course": _TABLE_SETTINGS_AT_FORMAT_1,
    "images": {"keep_depth": False},
    "latents": {"keep_wild_rows": True},
}


def migrate_model_state(
    header: dict[str, Any], tensors: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Migrate a bridge's state, from a model file or from a checkpoint.

    Args:
        header: The stored JSON header.
        tensors: The stored tensors by name.

    Returns:
        The header and the tensors in the current format.
    """
    if "traits" not in header:  # Formats 1 and 2 have only the record of the settings.
        settings = header["settings"]
        traits = {
            "standardise": settings.get("standardise", False),
            "martingale": settings.get("beta") == 0,
            "convolutional": bool(settings.get("patch")),
            "custom_network": settings.get("network") == "custom",
        }
        header = header | {"traits": traits}
    if "possible.whole" in tensors:  # Format 2 has an integer flag in place of the decimal step.
        tensors = dict(tensors)
        step = tensors.pop("possible.whole").double()
        tensors |= {"possible.step": step, "possible.resolution": torch.zeros_like(step)}
    return header, tensors


def migrate_run_config(config: dict[str, Any]) -> dict[str, Any]:
    """Migrate a run's `config.yaml`.

    Args:
        config: The stored config, with its `format` and a mapping as its `data`.

    Returns:
        The config, with the settings that its `format` implies.
    """
    if config["format"] == 1:
        data = _DATA_SETTINGS_AT_FORMAT_1.get(str(config["data"].get("kind")), {}) | config["data"]
        config = config | {"data": data, "kinds": "real", "one_model": False}
    return config


def migrate_resumed_method(settings: dict[str, Any]) -> dict[str, Any]:
    """Find the settings with which a run from before format 3 builds the modules that it had.

    They are not written to the run's config, because its checkpoints record that config.

    Args:
        settings: The record of the method's settings.

    Returns:
        The settings to override.
    """
    # DSB ignored `one_network`, and fitted each class separately.
    return {"one_network": False} if settings.get("loss") == "reversal" else {}


def migrate_module_checkpoint(checkpoint: dict[str, Any], phase_count: int, lr: float) -> None:
    """Migrate, in place, the entries that a `MatchingModule` adds to a Lightning checkpoint.

    Args:
        checkpoint: The loaded checkpoint.
        phase_count: The module's number of phases.
        lr: The default schedule's learning rate at the checkpoint's step.
    """
    step = checkpoint["global_step"]
    if "losses" not in checkpoint:  # Version 1 had no scheduler, and set the rate at each step.
        checkpoint |= {"losses": [], "sampler": [], "phases": phase_count}
        checkpoint["lr_schedulers"] = [{"last_epoch": step, "lr_lambdas": [None]}]
        for state in checkpoint.get("optimizer_states", ()):
            state["param_groups"][0]["lr"] = lr
    if "fused_steps" not in checkpoint:  # Fused steps advance Lightning's manual step counter.
        fit_loop = checkpoint.get("loops", {}).get("fit_loop", {})
        counter = fit_loop.get("epoch_loop.manual_optimization.optim_step_progress")
        checkpoint["fused_steps"] = bool(counter) and counter["total"]["completed"] == step
