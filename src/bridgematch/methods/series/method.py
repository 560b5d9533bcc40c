"""The `Method` that fits the conditional distribution of a time series's steps."""

from copy import deepcopy
from dataclasses import dataclass

from bridgematch.errors import UnsupportedError
from bridgematch.limits import check_element_count
from bridgematch.maths.pairs import Pairs
from bridgematch.methods.base import Method, Task
from bridgematch.methods.series.settings import SeriesSettings
from bridgematch.methods.series.training_steps import TrainingSteps
from bridgematch.schema import Config
from bridgematch.training.series import SeriesModule
from bridgematch.transforms.scaling import Scaling

EPOCH_COUNT, MIN_STEPS, MAX_STEPS = 30, 300, 1200
MIN_BATCH_SIZE, MAX_BATCH_SIZE, BATCH_TOKEN_COUNT = 64, 512, 6144
WRONG_DATA_MESSAGE = "method=series fits time series. Use fit_series, or data=series."


@dataclass(frozen=True, kw_only=True)
class SeriesTask(Task):
    """A task whose `pairs` are the training steps of `steps`."""

    steps: TrainingSteps


class SeriesMethod(Method[SeriesSettings]):
    """Trains a `StepNetwork` by maximum likelihood."""

    family, Settings = "series", SeriesSettings
    supports_time_budget = True

    @classmethod
    def for_pairs(cls, defaults: Config, changes: Config) -> Config:
        raise UnsupportedError(WRONG_DATA_MESSAGE)

    def fit_scaling(self, rows: Pairs, per_channel: bool = False) -> Scaling:
        """Return the identity, since the residuals are standardised already."""
        return Scaling.create_identity(rows.x_1.shape[1:])

    def resolve(self) -> SeriesSettings:
        token_count = self._get_steps().network.encoder.token_count
        batch_size = min(max(BATCH_TOKEN_COUNT // token_count, MIN_BATCH_SIZE), MAX_BATCH_SIZE)
        batch_size = self.settings.batch_size or batch_size
        numel = batch_size * token_count * (self.settings.width + self.settings.components)
        check_element_count("A batch", numel, "Lower batch_size.")
        steps = EPOCH_COUNT * self._get_steps().distinct_count // batch_size
        steps = min(max(steps, MIN_STEPS), MAX_STEPS)
        return self.settings.fill_nulls(steps=steps, batch_size=batch_size)

    def build(self) -> SeriesModule:
        settings, steps = self.settings, self._get_steps()
        optimisation = settings.build_optimisation(
            clip=settings.clip, weight_decay=settings.weight_decay
        )
        network, seed = deepcopy(steps.network), self.task.seed
        return SeriesModule(
            network, self.sampler(), optimisation, steps.held_out, settings.ema, seed
        )

    def _get_steps(self) -> TrainingSteps:
        if not isinstance(self.task, SeriesTask):
            raise UnsupportedError(WRONG_DATA_MESSAGE)
        return self.task.steps
