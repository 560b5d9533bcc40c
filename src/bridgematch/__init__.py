"""Learn to transport one distribution to another from unpaired samples.

>>> import bridgematch as bm
>>> source, target = bm.sample_toy("normal", 2000), bm.sample_toy("moons", 2000)
>>> bridge = bm.fit(source, target, eps=1.0)
>>> bridge.transport(source[:5], seed=0).shape
(5, 2)
"""

from importlib import import_module
from typing import TYPE_CHECKING

from bridgematch.errors import (
    BridgeError,
    FitWarning,
    InputError,
    NumericalError,
    RangeWarning,
    RowWarning,
    UnsupportedError,
)

if TYPE_CHECKING:
    from bridgematch.api import fit, fit_course
    from bridgematch.bridges.bridge import Bridge
    from bridgematch.bridges.loading import load
    from bridgematch.bridges.series import SeriesModel
    from bridgematch.data.toys import sample_toy
    from bridgematch.maths.training_batch import sample_training_batch
    from bridgematch.series import fit_series

__version__ = "0.1.0"
__all__ = [
    "Bridge",
    "BridgeError",
    "FitWarning",
    "InputError",
    "NumericalError",
    "RangeWarning",
    "RowWarning",
    "SeriesModel",
    "UnsupportedError",
    "fit",
    "fit_course",
    "fit_series",
    "load",
    "sample_toy",
    "sample_training_batch",
]

# These names are imported on first use, so `--help` needs no torch, and `load` no Lightning.
_LAZY_MODULES = {
    "Bridge": "bridges.bridge",
    "SeriesModel": "bridges.series",
    "fit": "api",
    "fit_course": "api",
    "fit_series": "series",
    "load": "bridges.loading",
    "sample_toy": "data.toys",
    "sample_training_batch": "maths.training_batch",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'bridgematch' has no attribute {name!r}")
    return getattr(import_module(f"bridgematch.{_LAZY_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
