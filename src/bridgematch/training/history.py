"""The training log of a module: rows of metrics, indexed by optimiser step."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from lightning.fabric.loggers import Logger
from torch import Tensor

TOTAL_LOSS = "loss"

type HistoryRow = dict[str, float]


class TrainingLog:
    """Holds the logged rows, and the losses of the steps that have not been logged yet.

    Pending losses stay on the device, so a training step does not synchronise with the host.

    Attributes:
        rows: one dictionary for each call of `append_row`, with the key "step".
        prefix: precedes every metric name, to distinguish the segments of a piecewise model.
    """

    def __init__(self) -> None:
        self.rows: list[HistoryRow] = []
        self.prefix = ""
        self._pending_losses: dict[str, list[Tensor]] = defaultdict(list)

    def set_prefix(self, prefix: str) -> None:
        """Put `prefix` before the metric names of later rows."""
        self.prefix = prefix

    def append_row(
        self, step: float, metrics: Mapping[str, float], loggers: Iterable[Logger]
    ) -> None:
        """Add the row of `metrics` at optimiser step `step`, and write it to `loggers`."""
        self.rows.append({"step": step} | {self.prefix + k: v for k, v in metrics.items()})
        write_rows(self.rows[-1:], loggers)

    def add_losses(self, losses: Mapping[str, Tensor]) -> None:
        """Keep the scalar losses of one batch, by metric name, until `pop_losses`."""
        for name, loss in losses.items():
            self._pending_losses[name].append(loss.detach())

    def pop_losses(self) -> dict[str, list[Tensor]]:
        """Return the losses that were added since the previous call, by metric name."""
        losses, self._pending_losses = self._pending_losses, defaultdict(list)
        return losses

    def get_state(self, reduce: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        """Return the checkpoint entries. `reduce` averages a pending loss over the ranks."""
        losses = {
            name: [reduce(loss.clone()) for loss in values]
            for name, values in self._pending_losses.items()
        }
        return {"history": self.rows, "losses": losses.pop(TOTAL_LOSS, []), "loss_terms": losses}

    def load_state(self, checkpoint: Mapping[str, Any]) -> None:
        """Restore the entries that `get_state` returned."""
        self.rows = checkpoint["history"]
        losses = {TOTAL_LOSS: checkpoint["losses"]} | checkpoint.get("loss_terms", {})
        self._pending_losses = defaultdict(list, losses)


def write_rows(rows: Iterable[HistoryRow], loggers: Iterable[Logger]) -> None:
    """Write each of `rows` to each of `loggers`, at the row's optimiser step."""
    for row in rows:
        metrics = {name: value for name, value in row.items() if name != "step"}
        for logger in loggers:
            logger.log_metrics(metrics, step=int(row["step"]))
