"""Build and run the Lightning `Trainer` of a fit. By default, it writes and prints nothing."""

import inspect
import logging
import math
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint, ProgressBar, Timer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment, Precision
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

from bridgematch.errors import BridgeError, InputError, build_unknown_name_error
from bridgematch.training.checkpoint_file import SafeCheckpointIO, build_corrupt_checkpoint_error
from bridgematch.training.checkpoints import CheckpointSaver
from bridgematch.training.cluster import (
    check_slurm_tasks,
    run_as_rank_zero,
    select_cluster_environment,
)
from bridgematch.training.matching import MatchingModule
from bridgematch.training.progress import StepProgressBar

DEFAULT_STEPS_PER_EXECUTION = 50
DEFAULT_EPOCH_COUNT = 20  # It applies if the fit has validation, callbacks or loop arguments.
# The arguments of `Trainer` that need no division of the fit into epochs.
EPOCH_INDEPENDENT_ARGUMENTS = {
    "accelerator",
    "devices",
    "num_nodes",
    "default_root_dir",
    "max_time",
}


@dataclass(frozen=True)
class TrainerFactory:
    """The user's choices of where and how to train, from which each module gets a `Trainer`.

    Attributes:
        device: The training device. In a distributed fit, it becomes this rank's GPU.
        progress_label: The label of a progress bar, or None for no bar.
        loggers: Lightning loggers.
        callbacks: The user's Lightning callbacks.
        trainer_arguments: The user's arguments of `Trainer`.
        steps_per_execution: The optimiser steps that are fused into one batch of Lightning's loop.
            By default, steps are fused unless a callback or an argument could observe them.
        checkpoint_saver: The callback that makes a run resumable.
        ckpt_path: A checkpoint to resume from.
        is_device_automatic: Whether `device` may still be changed to suit the fit.
        run_callbacks: Built-in callbacks of the run, which work with fused steps.
    """

    device: torch.device
    progress_label: str | None = None
    loggers: Sequence[Logger] = ()
    callbacks: Sequence[Callback] = ()
    trainer_arguments: dict[str, Any] = field(default_factory=dict)
    steps_per_execution: int | None = None
    checkpoint_saver: CheckpointSaver | None = None
    ckpt_path: Path | None = None
    is_device_automatic: bool = False
    run_callbacks: Sequence[Callback] = ()

    def __post_init__(self) -> None:
        known_arguments = inspect.signature(Trainer).parameters
        for key in self.trainer_arguments.keys() - known_arguments.keys():
            raise build_unknown_name_error("argument of Trainer", key, known_arguments)
        check_slurm_tasks(self.process_count)
        probe = self._device_probe
        if self.device.type == "cuda" and probe and probe.strategy.root_device.index:
            # This rank's GPU also encodes its data and holds its bridge.
            object.__setattr__(self, "device", probe.strategy.root_device)

    @cached_property
    def process_count(self) -> int:
        """The number of training processes, on all nodes."""
        probe = self._device_probe
        return probe.num_devices * probe.num_nodes if probe else 1

    def create_auxiliary_factory(self, label: str) -> Self:
        """Return a factory for a preparatory fit, such as a codec's, with default settings."""
        return type(self)(self.device, self.progress_label and label)

    def fit_module(
        self, module: MatchingModule, method_callbacks: Sequence[Callback], precision: str = "32"
    ) -> None:
        """Train `module` in place.

        Args:
            module: The Lightning module.
            method_callbacks: The method's callbacks, which run before the user's.
            precision: "32" or "bf16". The user's precision argument or plugin takes precedence.
        """
        is_distributed = self.process_count > 1
        arguments = self._get_device_arguments() | self._configure_loop(module)
        if not any(isinstance(plugin, Precision) for plugin in self._list_user_plugins()):
            arguments["precision"] = "bf16-mixed" if precision == "bf16" else "32-true"
        callbacks = self._collect_callbacks(module, method_callbacks)
        arguments |= {
            "logger": list(self.loggers) or False,
            "enable_progress_bar": _has_instance(callbacks, ProgressBar),
            "enable_model_summary": False,
            "enable_autolog_hparams": False,
        }
        if SLURMEnvironment.detect() and not _has_instance(callbacks, ModelCheckpoint):
            # Lightning would resume from any hpc_ckpt_N.ckpt in the working directory.
            arguments["default_root_dir"] = Path(os.devnull, "none")
        arguments |= self._get_forwarded_arguments() | {
            "callbacks": callbacks,
            "enable_checkpointing": _has_instance(callbacks, Checkpoint),
        }
        if is_distributed:
            arguments["strategy"] = _enable_find_unused_parameters(
                arguments.get("strategy", "auto")
            )
        with _silence_lightning(), nullcontext() if is_distributed else run_as_rank_zero():
            arguments["plugins"] = self._collect_plugins(is_distributed)
            self._run_trainer(_create_trainer(arguments), module)

    @cached_property
    def _device_probe(self) -> Trainer | None:
        """A `Trainer` that only resolves the user's `devices` and `num_nodes`, if there are any."""
        if not self.trainer_arguments.keys() & {"devices", "num_nodes"}:
            return None
        with _silence_lightning():
            arguments = {"barebones": True, "plugins": self._collect_plugins(is_distributed=True)}
            return _create_trainer(self._get_device_arguments() | arguments)

    def _get_device_arguments(self) -> dict[str, Any]:
        accelerator = self.trainer_arguments.get("accelerator", self.device.type)
        devices = [self.device.index] if accelerator == self.device.type == "cuda" else 1
        overrides = {
            k: v for k, v in self.trainer_arguments.items() if k in ("devices", "num_nodes")
        }
        return {"accelerator": accelerator, "devices": devices} | overrides

    def _get_forwarded_arguments(self) -> dict[str, Any]:
        """Return the user's arguments, without those that a saver or the loggers replace."""
        arguments = dict(self.trainer_arguments)
        if self.checkpoint_saver:
            arguments.pop("max_time", None)
        if self.loggers:
            arguments.pop("logger", None)  # Its only possible value here is True.
        return arguments

    def _configure_loop(self, module: MatchingModule) -> dict[str, Any]:
        """Set the module's fused steps, and return the arguments that define the epochs."""
        user_arguments = self.trainer_arguments
        loop_arguments = user_arguments.keys() - EPOCH_INDEPENDENT_ARGUMENTS
        needs_epochs = self.callbacks or module.validation or loop_arguments
        needs_single_steps = (
            needs_epochs
            or self.process_count > 1
            or module.optimisation.has_custom_schedule
            or user_arguments.get("max_time")  # Lightning checks it only between batches.
        )
        default_count = 1 if needs_single_steps else DEFAULT_STEPS_PER_EXECUTION
        fused_count = self.steps_per_execution or default_count
        module.set_steps_per_execution(fused_count)
        arguments: dict[str, Any] = {"max_epochs": -1, "num_sanity_val_steps": 0}
        if needs_epochs and not user_arguments.keys() & {
            "val_check_interval",
            "limit_train_batches",
        }:
            epoch_count = max(user_arguments.get("max_epochs") or 0, 0) or DEFAULT_EPOCH_COUNT
            steps_per_epoch = math.ceil(module.total_steps / epoch_count)
            accumulation = user_arguments.get("accumulate_grad_batches", 1)
            arguments["limit_train_batches"] = (
                math.ceil(steps_per_epoch / fused_count) * accumulation
            )
            if fused_count == 1:
                arguments["max_epochs"] = math.ceil(module.total_steps / steps_per_epoch)
        return arguments | ({} if module.validation else {"limit_val_batches": 0})

    def _collect_callbacks(
        self, module: MatchingModule, method_callbacks: Sequence[Callback]
    ) -> list[Callback]:
        for callback in self.callbacks:
            monitor = str(getattr(callback, "monitor", ""))
            if monitor.startswith("val/") and not module.validation:
                raise InputError(
                    f"{type(callback).__name__} monitors {monitor}, but the fit has no validation "
                    "data. Give validation=0.1."
                )
        callbacks = [*method_callbacks, *self.run_callbacks, *self.callbacks]
        user_arguments = self.trainer_arguments
        if user_arguments.get("enable_checkpointing") and not _has_instance(callbacks, Checkpoint):
            callbacks.append(ModelCheckpoint())
        has_bar = user_arguments.get("enable_progress_bar", _has_instance(callbacks, ProgressBar))
        if self.progress_label and not has_bar:
            callbacks.append(StepProgressBar(self.progress_label))
        if saver := self.checkpoint_saver:
            # A Timer would end the fit as if it were complete, so the saver enforces the limit.
            saver.set_time_limit(_parse_time_limit(user_arguments.get("max_time"), callbacks))
            callbacks = [*(c for c in callbacks if not _has_time_limit(c)), saver]
        return callbacks

    def _list_user_plugins(self) -> list[Any]:
        plugins = self.trainer_arguments.get("plugins") or []
        return list(plugins) if isinstance(plugins, Sequence) else [plugins]

    def _collect_plugins(self, is_distributed: bool) -> list[Any]:
        plugins = self._list_user_plugins()
        if not _has_instance(plugins, CheckpointIO):
            plugins.append(SafeCheckpointIO())
        if not _has_instance(plugins, ClusterEnvironment):
            plugins += filter(None, [select_cluster_environment(is_distributed)])
        return plugins

    def _run_trainer(self, trainer: Trainer, module: MatchingModule) -> None:
        try:
            trainer.fit(module, ckpt_path=self.ckpt_path, weights_only=True)
        except SIGTERMException:  # It would end the process with exit status 0.
            sys.exit(128 + signal.SIGTERM)
        except SystemExit as exit_request:  # Lightning exits on Ctrl-C, which would end a notebook.
            is_interrupt = isinstance(exit_request.__context__, KeyboardInterrupt)
            raise (KeyboardInterrupt() if is_interrupt else exit_request) from None
        except MisconfigurationException as error:
            raise InputError(f"trainer: {error}") from error
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            is_restoring = self.checkpoint_saver and not self.checkpoint_saver.has_started
            if self.ckpt_path and is_restoring and not isinstance(error, BridgeError):
                raise build_corrupt_checkpoint_error(self.ckpt_path) from error
            raise


def _has_instance(objects: Sequence[object], cls: type) -> bool:
    return any(isinstance(item, cls) for item in objects)


def _create_trainer(arguments: dict[str, Any]) -> Trainer:
    try:
        return Trainer(**arguments)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise InputError(f"trainer: {error}") from error


def _has_time_limit(callback: Callback) -> bool:
    return isinstance(callback, Timer) and callback.time_remaining() is not None


def _parse_time_limit(max_time: Any, callbacks: Sequence[Callback]) -> float:
    """Return the seconds of the shortest of `max_time` and any `Timer` in `callbacks`, or inf."""
    try:
        timers = [Timer(max_time), *(c for c in callbacks if isinstance(c, Timer))]
    except (MisconfigurationException, TypeError, AttributeError) as error:
        raise InputError(
            f"trainer.max_time must have the form DD:HH:MM:SS, not {max_time!r}."
        ) from error
    limits = [timer.time_remaining() for timer in timers]
    return min((limit for limit in limits if limit is not None), default=math.inf)


def _enable_find_unused_parameters(strategy: Any) -> Any:
    """Allow unused parameters in DDP, since alternating methods train one network per phase."""
    if strategy == "auto":
        strategy = "ddp_notebook" if hasattr(sys, "ps1") else "ddp"
    is_ddp = strategy in ("ddp", "ddp_spawn", "ddp_fork", "ddp_notebook")
    return f"{strategy}_find_unused_parameters_true" if is_ddp else strategy


@contextmanager
def _silence_lightning() -> Iterator[None]:
    """Hide Lightning's INFO messages and its warnings about the defaults that this module sets."""
    loggers = [logging.getLogger(f"lightning.{package}") for package in ("pytorch", "fabric")]
    original_levels = [logger.level for logger in loggers]
    was_deterministic = torch.are_deterministic_algorithms_enabled()  # `Trainer` sets it globally.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "GPU available but not used|The `srun` command is avail")
        warnings.filterwarnings("ignore", "The number of training batches")  # Logs span epochs.
        warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning uses a deprecated torch class.
        try:
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            yield
        finally:
            if torch.are_deterministic_algorithms_enabled() != was_deterministic:
                torch.use_deterministic_algorithms(was_deterministic)
            for logger, level in zip(loggers, original_levels, strict=True):
                logger.setLevel(level)
