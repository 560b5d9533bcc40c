"""The optimiser and its learning-rate schedule.

By default, at step k of a phase of K steps, the learning rate is

    lr × p × min(1, (k + 1) / (w K)) × (1 − k / K),

where w is `warmup_fraction`, and p falls geometrically from 1 to `last_lr_share` over the phases.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from bridgematch.errors import InputError


@dataclass(frozen=True)
class Optimisation:
    """The number of steps, the batch size and the optimiser of a `MatchingModule`.

    Args:
        steps: the number of optimiser steps in each phase.
        lr: the peak learning rate.
        batch_size: the number of samples in each batch, on each rank.
        clip: the maximum gradient norm, unless the `Trainer` sets `gradient_clip_val`.
        weight_decay: the decoupled weight decay.
        betas: the decay rates of the first and second moments of the gradient.
        last_lr_share: the peak learning rate of the last phase, as a fraction of `lr`.
        steps_per_execution: the number of batches, and so of optimiser steps, in one
            `training_step`. Lightning's loop costs about as much as the step of a small model.
        optimiser: creates a custom optimiser from the parameters. Its learning rate is constant
            unless `scheduler` is given too.
        scheduler: creates a custom scheduler from the optimiser. It is stepped after every
            optimiser step of every phase, except for `ReduceLROnPlateau`, which is stepped on
            `val/loss` after each epoch.
        warmup_fraction: the fraction of each phase in which the learning rate rises.
    """

    steps: int
    lr: float
    batch_size: int
    clip: float | None = None
    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.99)
    last_lr_share: float = 1.0
    steps_per_execution: int = 1
    optimiser: Callable[[Iterable[Tensor]], Optimizer] | None = None
    scheduler: Callable[[Optimizer], LRScheduler] | None = None
    warmup_fraction: float = 0.05

    @property
    def has_custom_schedule(self) -> bool:
        """Whether a custom optimiser or scheduler controls the learning rate."""
        return bool(self.optimiser or self.scheduler)

    def share(self, step: int, phases: int) -> float:
        """Return the default schedule's learning rate, as a fraction of `lr`.

        Args:
            step: the number of optimiser steps taken, over all phases.
            phases: the number of phases in the fit.
        """
        phase, step_in_phase = divmod(min(step, self.steps * phases - 1), self.steps)
        peak = self.last_lr_share ** (phase / max(phases - 1, 1))
        warmup = (step_in_phase + 1) / max(self.warmup_fraction * self.steps, 1)
        return float(peak * min(1, warmup) * (1 - step_in_phase / self.steps))

    def build(self, parameters: list[Any], phases: int, default: Callable[..., Optimizer]) -> Any:
        """Create the optimiser and its scheduler.

        Args:
            parameters: the trained parameters, or groups of them.
            phases: the number of phases in the fit.
            default: the constructor to use without `optimiser`. It takes AdamW's arguments.

        Returns:
            A result for Lightning's `configure_optimizers`.
        """
        if self.optimiser:
            optimiser = self.optimiser(parameters)
        else:
            optimiser = default(
                parameters, lr=self.lr, betas=self.betas, weight_decay=self.weight_decay
            )
            if isinstance(optimiser, AdamW):
                optimiser.register_load_state_dict_pre_hook(_validate_adam_state)
        if self.scheduler:
            scheduler = self.scheduler(optimiser)
            _check_scheduler_length(scheduler, self.steps, phases)
        elif self.optimiser:
            return optimiser
        else:
            scheduler = LambdaLR(optimiser, lambda step: self.share(step, phases))
        if isinstance(scheduler, ReduceLROnPlateau):
            return [optimiser], [{"scheduler": scheduler, "monitor": "val/loss"}]
        return [optimiser], [{"scheduler": scheduler, "interval": "step"}]


def _check_scheduler_length(scheduler: LRScheduler, steps: int, phase_count: int) -> None:
    """Reject a scheduler such as `OneCycleLR` that would raise before the fit ends."""
    total_steps = steps * phase_count
    if (length := getattr(scheduler, "total_steps", None)) and length < total_steps:
        detail = f" ({phase_count} phases of {steps:,})" if phase_count > 1 else ""
        raise InputError(
            f"The scheduler ends after {length:,} steps, but the fit takes {total_steps:,}"
            f"{detail}. Raise the scheduler's total_steps, or lower steps."
        )


def _validate_adam_state(optimiser: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Rebuild a saved state with checked shapes, since fused AdamW does no bounds checks."""
    (group,) = optimiser.state_dict()["param_groups"]
    parameters = optimiser.param_groups[0]["params"]
    states: dict[int, dict[str, Tensor]] = {}
    for index, state in saved["state"].items():
        states[index] = {"step": torch.tensor(float(state["step"]), device="cpu")}
        for name in ("exp_avg", "exp_avg_sq"):
            if state[name].shape != parameters[index].shape:
                raise ValueError(f"The optimiser's {name} does not have its parameter's shape.")
            states[index][name] = torch.empty_like(parameters[index]).copy_(state[name])
    lr = float(saved["param_groups"][0]["lr"])
    return {"state": states, "param_groups": [group | {"lr": lr}]}
