"""The settings that `transport`, `evaluate` and `annotate` share."""

from dataclasses import replace
from typing import Any, cast

from bridgematch.bridges.bridge import Bridge
from bridgematch.bridges.loading import load, load_bridge
from bridgematch.bridges.series import SeriesModel, is_series_file
from bridgematch.io.tables.options import ReadSettings
from bridgematch.runs.job import CommandSettings, Job
from bridgematch.schema import ExpandedPath


class ModelCommandSettings(CommandSettings, ReadSettings):
    """The keys of a command that applies a fitted model to files."""

    model: ExpandedPath

    def load_series_model(self, job: Job) -> SeriesModel | None:
        """Load `model` if it is a time-series model, and otherwise return None."""
        if not is_series_file(self.model):
            return None
        network = job.instantiate_targets(job.config["network"], ["network"])
        return cast(SeriesModel, load(self.model, network, device=self.device))

    def load_bridge(self, job: Job, codec: Any) -> Bridge:
        """Load `model`.

        Args:
            job: The job, whose `network` key builds a custom network if the model has one.
            codec: The model's custom codec, or None.

        Returns:
            The bridge, on `device`. If `key` is set, the bridge reads that entry of its inputs.
        """
        network = job.instantiate_targets(job.config["network"], ["network"])
        bridge = load_bridge(self.model, network, codec=codec, device=self.device)
        return replace(bridge, layout=replace(bridge.layout, key=self.key or bridge.layout.key))
