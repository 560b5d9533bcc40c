"""`SeriesModel`, the public interface of a fitted time-series model."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from os import PathLike
from typing import Any, Self

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from bridgematch.bridges.bridge import Bridge
from bridgematch.bridges.inputs import check_seed
from bridgematch.bridges.model import State
from bridgematch.bridges.series_process import SeriesProcess
from bridgematch.data.containers import Data
from bridgematch.data.series import SeriesFormat
from bridgematch.errors import InputError, add_error_context
from bridgematch.io.model_file import resolve_model_path, write_model
from bridgematch.limits import check_element_count
from bridgematch.nn.step_network import StepNetwork
from bridgematch.runtime.devices import resolve_device
from bridgematch.runtime.randomness import create_generator, fork_global_rng
from bridgematch.runtime.state_dicts import add_prefix, extract_prefixed
from bridgematch.transforms.increments import IncrementTransform

SERIES_TYPE = "series"  # the "type" in the header of a model file
NETWORK_KEYS = ("channels", "factors", "length", "lags", "width", "components")


@dataclass(repr=False)
class SeriesModel:
    """A generative model of time series, in which each step is a bridge conditioned on the past.

    `fit_series` and `load` return one. Results are in the data's units. They have the type of the
    `history` if one is given, and otherwise that of the training data. A data frame has the fitted
    columns, and is indexed by `path` and `step`.

    Attributes:
        settings: The settings that the fit used, including those chosen from the data.
        statistics: For each statistic of the returns, its `real` value on the training data, its
            `generated` value, their `error` and its `standard_error`. `check=False` skips them.
        history: The training log, as one dictionary for each logged step. It is not saved.
    """

    process: SeriesProcess
    series_format: SeriesFormat
    settings: dict[str, Any]
    statistics: dict[str, dict[str, float]] = field(default_factory=dict)
    history: list[dict[str, float]] = field(default_factory=list)

    def __repr__(self) -> str:
        channel_count, name = self.process.network.channel_count, self.settings.get("name")
        return f"SeriesModel({name!r}, channels={channel_count}, window={self.window})"

    @property
    def window(self) -> int:
        """The length of the training paths or windows."""
        return self.process.network.encoder.length

    def generate(
        self,
        count: int,
        length: int | None = None,
        *,
        history: Data = None,
        seed: int | None = None,
    ) -> Data:
        """Generate paths. The default step is drawn exactly, without an SDE solver.

        Args:
            count: The number of paths.
            length: The number of values in each. It defaults to `window`, and may exceed it.
            history: The past to continue: one series (m, channels) for all paths, or one for each,
                (count, m, channels). The result does not repeat it. Without a history, paths start
                as the training paths do.
            seed: The seed of the noise. By default, each call draws new noise.

        Returns:
            The paths, (count, length, channels).
        """
        paths = self.generate_tensor(count, length, history=history, seed=seed)
        return self.series_format.write_series(paths, range(1, paths.shape[1] + 1), history)

    def generate_tensor(
        self,
        count: int,
        length: int | None = None,
        *,
        history: Data = None,
        seed: int | None = None,
    ) -> Tensor:
        """Return the paths of `generate` as a float64 tensor on the CPU."""
        length = self.window if length is None else length
        _check_count("length", length, minimum=1)
        check_element_count("A path", length, "Lower length.")
        return self._sample_paths(count, range(1, length + 1), history, seed)

    def trajectory(
        self, count: int, times: Iterable[float], *, history: Data = None, seed: int | None = None
    ) -> Data:
        """Generate paths in continuous time, by sampling the bridge within each step.

        Args:
            count: The number of paths.
            times: The times at which to return states, in any order. Time k is the k-th generated
                value. Time 0 is the last value of `history`; without one, times start at 1.
            history: As for `generate`.
            seed: As for `generate`. With the default step, the states at integer times are those
                that `generate` gives for the same seed.

        Returns:
            The states, (count, len(times), channels).
        """
        earliest = 1 if history is None else 0
        try:
            values = [float(t) for t in times]
        except (TypeError, ValueError):
            values = []
        if not values or not all(earliest <= t < math.inf for t in values):
            raise InputError(
                f"times must be a list of finite numbers from {earliest} on, not {times!r:.60}."
                + " Earlier times need a history." * earliest
            )
        states = self._sample_paths(count, values, history, seed)
        return self.series_format.write_series(states, values, history)

    def forecast(self, history: Data, count: int, *, seed: int | None = None) -> Data:
        """Draw the next value after every step of observed series, as a backtest needs.

        Args:
            history: One series (m, channels), or several, (n, m, channels).
            count: The number of draws.
            seed: As for `generate`.

        Returns:
            Draws (count, n, m, channels), as a tensor if `history` is one, and otherwise as an
            array. Index t holds draws of value t + 1, given the values up to t.
        """
        _check_count("count", count, minimum=1)
        levels = self._read_levels(history)
        check_element_count("The forecasts", count * levels.numel(), "Lower count.")
        draws = self.process.sample_next(levels, count, _resolve_seed(seed))
        return _convert_like(self.process.transform.restore_values(draws), history)

    def volatility(self, history: Data) -> Data:
        """Compute the standard deviation of the next value after every step of observed series.

        For a channel that is modelled in logarithms, it is that of the log-return.

        Args:
            history: One series (m, channels), or several, (n, m, channels).

        Returns:
            The standard deviations (n, m, channels), as a tensor if `history` is one, and otherwise
            as an array. Index t refers to value t + 1, given the values up to t.
        """
        return _convert_like(self.process.compute_volatility(self._read_levels(history)), history)

    def to(self, device: str | torch.device) -> Self:
        """Move the computation to `device`, as `Bridge.to` does, and return this model."""
        device, process = resolve_device(device), self.process
        self.process = replace(
            process,
            transform=process.transform.to(device),
            network=process.network.to(device),
            innovation_bridge=process.innovation_bridge and process.innovation_bridge.to(device),
        )
        return self

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model atomically to one self-contained file, which `load` opens.

        Args:
            path: The file, or an existing directory in which to write `model.safetensors`.
        """
        write_model(resolve_model_path(path), *self.state())

    def state(self) -> State:
        """Return the whole model as a JSON header and a dictionary of tensors."""
        process, bridge = self.process, self.process.innovation_bridge
        bridge_header, bridge_tensors = bridge.state() if bridge else (None, {})
        header = {
            "type": SERIES_TYPE,
            "format": self.series_format.get_header(),
            "network": dict(zip(NETWORK_KEYS, process.network.arguments, strict=True)),
            "eps": process.eps,
            "beta": process.beta,
            "innovation_bridge": bridge_header,
            "settings": self.settings,
            "statistics": self.statistics,
        }
        tensors = add_prefix("transform.", process.transform.tensors)
        tensors |= add_prefix("network.", process.network.state_dict())
        return header, tensors | add_prefix("innovation_bridge.", bridge_tensors)

    @classmethod
    def from_state(
        cls, state: State, network: nn.Module | None = None, device: str | torch.device = "cpu"
    ) -> Self:
        """Rebuild a model from its `state`. `network` and `device` are as for `load`."""
        header, tensors = state
        series_format = SeriesFormat.from_header(header["format"])
        transform = IncrementTransform.from_tensors(extract_prefixed("transform.", tensors))
        step_network = _restore_network(header["network"], extract_prefixed("network.", tensors))
        shapes = {series_format.layout.shape, tuple(transform.persistence.shape)}
        if shapes != {(step_network.channel_count,)}:
            raise ValueError("its channel counts disagree")
        if not (0 < header["eps"] < math.inf and header["beta"] >= 0):
            raise ValueError("its eps or beta is out of range")
        bridge = None
        if bridge_header := header["innovation_bridge"]:
            bridge_state = bridge_header, extract_prefixed("innovation_bridge.", tensors)
            bridge = Bridge.from_state(bridge_state, network)
        process = SeriesProcess(transform, step_network, header["eps"], header["beta"], bridge)
        return cls(process, series_format, header["settings"], header["statistics"]).to(device)

    def _read_levels(self, history: Data) -> Tensor:
        with add_error_context("history"):
            series = self.series_format.read_series(history).to(self.process.device)
            return self.process.transform.compute_levels(series)

    def _sample_paths(
        self, count: int, times: Sequence[float], history: Data, seed: int | None
    ) -> Tensor:
        _check_count("count", count, minimum=0)
        process, channel_count = self.process, self.process.network.channel_count
        check_element_count("The paths", count * len(times) * channel_count, "Lower count.")
        if history is None:
            past = torch.empty(1, 0, channel_count, dtype=torch.float64, device=process.device)
        elif len(past := self._read_levels(history)) not in (1, count):
            raise InputError(f"history has {len(past):,} series. Give one, or count={count:,}.")
        sorted_times, order = np.unique(times, return_inverse=True)
        levels = process.sample_paths(past, count, sorted_times.tolist(), _resolve_seed(seed))
        return process.transform.restore_values(levels).cpu()[:, torch.from_numpy(order)]


def is_series_file(path: str | PathLike[str]) -> bool:
    """Return whether the header of the model file `path` declares a series. Nothing is verified."""
    if not (path := resolve_model_path(path)).is_file():
        return False
    try:
        with safe_open(path, framework="pt") as file:
            return bool(json.loads(file.metadata()["header"])["type"] == SERIES_TYPE)
    except (OSError, SafetensorError, LookupError, TypeError, ValueError):
        return False


def _restore_network(sizes: dict[str, int], tensors: dict[str, Tensor]) -> StepNetwork:
    """Rebuild the network. Its sizes are checked against the tensors before any allocation."""
    arguments = [sizes[key] for key in NETWORK_KEYS]
    with torch.device("meta"):
        expected = {name: x.shape for name, x in StepNetwork(*arguments).state_dict().items()}
    if expected != {name: x.shape for name, x in tensors.items()}:
        raise ValueError("its network's sizes do not match its tensors")
    with fork_global_rng():
        network = StepNetwork(*arguments)
    network.load_state_dict(tensors)
    return network.requires_grad_(False)


def _check_count(name: str, value: Any, minimum: int) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}.")


def _resolve_seed(seed: int | None) -> int:
    check_seed(seed)
    return create_generator(seed).initial_seed()


def _convert_like(values: Tensor, like: Data) -> Data:
    return values.to(like.device) if isinstance(like, Tensor) else values.cpu().numpy()
