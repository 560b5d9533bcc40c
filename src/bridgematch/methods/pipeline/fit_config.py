"""The validated configuration of one fit: everything except its data."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from bridgematch.bridges.bridge import Bridge
from bridgematch.bridges.traits import Standardise
from bridgematch.maths.perturbations import Perturbation
from bridgematch.methods.pipeline.heuristics import Heuristics, load_heuristics
from bridgematch.methods.pipeline.image_codecs import CodecChoice
from bridgematch.methods.pipeline.latent_cache import LatentCache
from bridgematch.methods.populations import PopulationSettings
from bridgematch.methods.settings import MethodSettings
from bridgematch.training.trainer_factory import TrainerFactory
from bridgematch.transforms.column_types import DeclaredKinds


@dataclass(frozen=True)
class PreprocessingConfig:
    """The steps between the data and the latents that a method is fitted to.

    Attributes:
        codec: The settings of an image codec, a custom codec, or None.
        standardise: The column normalisation, or None to choose it from the data.
        pca: The number of principal components, or None.
        cache: The disk cache of fitted codecs and encoded images.
        kinds: The caller's declarations of column types.
    """

    codec: CodecChoice = None
    standardise: Standardise | None = False
    pca: int | None = None
    cache: LatentCache = field(default_factory=LatentCache)
    kinds: DeclaredKinds = None


@dataclass(frozen=True)
class FitConfig:
    """The settings of a fit, which `fit` and `bridgematch train` compose in the same way.

    Attributes:
        method: The method's settings, in which a null is chosen from the data.
        seed: The root of every random stream.
        trainer_factory: The device, and the arguments of each Lightning `Trainer`.
        preprocessing: The codecs and the column normalisation.
        perturbation: An error to inject into an iterative method.
        initial_bridge: The bridge to fine-tune.
        population: The settings of an unbalanced fit.
        one_model: Whether all classes share one model, or None to choose from their number.
        check: Whether to run the slower diagnostics after training.
        time_budget: The seconds of training, for all segments together.
        heuristics: The tuned values behind the automatic choices.
        check_thresholds: Overrides of the diagnostics' thresholds.
    """

    method: MethodSettings
    seed: int
    trainer_factory: TrainerFactory
    preprocessing: PreprocessingConfig
    perturbation: Perturbation | None = None
    initial_bridge: Bridge | None = None
    population: PopulationSettings = field(default_factory=PopulationSettings)
    one_model: bool | None = None
    check: bool = True
    time_budget: float | None = None
    heuristics: Heuristics = field(default_factory=load_heuristics)
    check_thresholds: Mapping[str, float] = field(default_factory=dict)
