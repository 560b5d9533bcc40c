"""`Bridge`, the public interface of a fitted model, in the caller's types and units."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, Self

import torch
from torch import Tensor, nn

from bridgematch.bridges.ancestry import estimate_fates, estimate_plan, read_cells
from bridgematch.bridges.components import BridgeComponents
from bridgematch.bridges.density import compute_log_prob, compute_volatility
from bridgematch.bridges.dynamics import BridgeDynamics
from bridgematch.bridges.export import export_program
from bridgematch.bridges.inputs import get_sample_shape, read_observed_samples
from bridgematch.bridges.model import Model, State
from bridgematch.bridges.parts import extract_segment
from bridgematch.bridges.piecewise import PiecewiseModel
from bridgematch.bridges.resizing import adapt_to_shape
from bridgematch.bridges.sampling import generate_samples, sample_trajectories
from bridgematch.bridges.segment import Segment
from bridgematch.bridges.serialisation import get_bridge_state, restore_bridge
from bridgematch.data.codecs.base import Codec
from bridgematch.data.containers import Data, is_instance_of, set_sample_time
from bridgematch.data.layout import Layout
from bridgematch.errors import InputError, UnsupportedError
from bridgematch.io.model_file import resolve_model_path, write_model
from bridgematch.potentials.optimality import Optimality
from bridgematch.runtime.devices import resolve_device
from bridgematch.singlecell.descendants import compute_expected_descendants
from bridgematch.transforms.scaling import Scaling


class Bridge(BridgeComponents):
    """A fitted process dX = α(t, X) dt + σ(t, X) dW from the source to the target distribution.

    `fit`, `fit_course` and `load` return one. Its methods take a NumPy array, a tensor, a data
    frame or an AnnData of n samples, and return results in the same type, units and order, on the
    input's device. Gradients flow to an input tensor that requires them. Times run from 0 to 1, or
    over the observed times of a time course.

    Attributes:
        settings: The settings that the fit used, including those chosen from the data. For a neural
            method, `settings["nfe"]` is the number of network evaluations per sample. This is a
            record, so changing it has no effect.
        history: The training log, as one dictionary for each logged step. It is not saved.
        layout: The `shape` of one sample, and the names of its `columns`.
    """

    def __repr__(self) -> str:
        values = {key: self.settings.get(key) for key in ("eps", "beta")}
        details = "".join(f", {key}={x:.4g}" for key, x in values.items() if x is not None)
        return f"Bridge({self.settings.get('name')!r}, shape={self.layout.shape}{details})"

    @property
    def times(self) -> Sequence[float]:
        """The observed times, which are 0 and 1 unless this is a time course."""
        return self.piecewise_model.times

    @property
    def optimality(self) -> dict[str, float]:
        """The duality diagnostics of a mixture fit, which show how close to optimal it is.

        The keys are the dual's `lower_bound` and its `standard_error`, the process's `cost`, its
        `marginal_error`, and `marginal_floor`, the error that sampling noise alone gives. Over
        intervals and classes, the costs are summed and the error is the largest.
        """
        segments = self.piecewise_model.iterate_segments()
        diagnostics = [segment.optimality for segment in segments if segment.optimality]
        if not diagnostics:
            raise UnsupportedError(
                "This bridge has no dual bound. optimality needs a finished light_sbb fit."
            )
        return Optimality.combine_segments(diagnostics)._asdict()

    def transport(self, x: Data, t: float | None = None, **options: Any) -> Data:
        """Sample X_t given X_0 = x.

        Args:
            x: The initial samples, (n, ...).
            t: The time at which to stop. By default the last time, or the first with `reverse`.
            **options: The options of `trajectory`.

        Returns:
            The transported samples, with the type and shape of `x`. A table keeps its other
            columns, and its time column becomes `t`.
        """
        t = self.times[0 if options.get("reverse") else -1] if t is None else t
        result = self.layout.write_features(sample_trajectories(self, x, [t], **options)[0], x)
        if self.time_column is None:
            return result
        return set_sample_time(result, self.time_column, self.piecewise_model.parse_time(t))

    def trajectory(self, x: Data, times: Iterable[float], **options: Any) -> Data:
        """Sample one path from each input.

        An option that the fitted method does not support raises `UnsupportedError`.

        Args:
            x: The initial samples, (n, ...). Images may differ from the training size, and so may
                sequences and sets if a custom network accepts them.
            times: The times at which to return states, in any order.
            **options: The keywords below.

        Keyword Args:
            seed (int): The seed of the noise. By default, each call draws new noise.
            reverse (bool): Whether to run the reverse process, from the last time.
            start (float): The time of `x`. By default it is read from the time column, or is the
                first time. A neural or lattice model accepts any time, not just an observed one.
            mean (bool | int): Whether to return E[X_t | X_0 = x] instead of a sample. Without a
                closed form, it is the average of 64 draws, or of this many.
            condition (Any): One class for all samples, or one for each. By default it is read from
                the fitted columns. With several class columns, give a list with one entry for each.
            covariates (Any): One value of the covariates for all samples, or one for each, or a
                mapping from column names to values. By default they are read from the columns.
            guidance (float): The classifier-free guidance weight of a conditional network. 1 is the
                conditional model, and more makes the outputs more typical of their condition.
            underlying (bool): Whether to return the Schrödinger bridge Y that underlies a
                Schrödinger–Bass bridge X.
            sampler (str): "sde", or "ode" for the probability flow.
            solver (str | Callable): The name of a solver, or a function
                `solver(drift, x, t, dt, noise)` that takes one step in normalised coordinates.
            solver_steps (int): The number of steps of a fixed-step solver, in each interval.
            time_grid (str | Sequence[float]): The spacing of those steps, "sinusoidal" or
                "uniform", or the list of the solver's times.
            atol (float): The absolute tolerance of an adaptive solver, in normalised coordinates.
            rtol (float): The relative tolerance of an adaptive solver.
            guidance_fn (Callable): A function `guidance_fn(x_t, t)` whose result is added to the
                drift, in the data's units. It gets a tensor (n, ...) and a float, with autograd
                enabled. It is called separately for each class, start time and block of `mean`.
            observed (Data): Values that the terminal samples must have where `mask` is True, for
                inpainting. They broadcast to (n, ...), and may be NaN elsewhere.
            mask (Data): True for each known element of `observed`. It broadcasts to (n, ...).
            corrector_steps (int): For inpainting, the inner iterations of each solver step.
            check_range (bool): False accepts inputs outside the training range without a warning.

        Returns:
            The states (len(times), n, ...), as a tensor if `x` is one, and otherwise as an array.
        """
        if not isinstance(times, Iterable):
            raise InputError(f"times must be a list of times, such as [0, 0.5, 1], not {times!r}.")
        return self.layout.convert_array(sample_trajectories(self, x, list(times), **options), x)

    def generate(self, count: int, *, seed: int | None = None, **options: Any) -> Data:
        """Generate new samples from a bridge whose source is "noise".

        Args:
            count: The number of samples.
            seed: The seed of the noise. By default, each call draws new noise.
            **options: The options of `trajectory`, such as `condition`, `covariates`, `guidance`,
                `observed` and `mask`. In addition, `shape` sets the shape of one sample, such as a
                longer sequence, if a custom network accepts it.

        Returns:
            A data frame of the features if the target was one, and otherwise a tensor (count, ...).
        """
        samples = self.generate_tensor(count, seed=seed, **options)
        if not self.layout.is_dataframe:
            return samples
        steps = self.column_support.step if self.column_support else torch.zeros(self.layout.shape)
        return self.layout.build_dataframe(samples, (steps >= 1).tolist())

    def generate_tensor(self, count: int, *, seed: int | None = None, **options: Any) -> Tensor:
        """Return the samples of `generate` as a tensor, with categorical features one-hot."""
        return generate_samples(self, count, seed=seed, **options)

    def drift(
        self,
        x: Data,
        t: float | Data | None = None,
        *,
        reverse: bool = False,
        condition: Any = None,
        covariates: Any = None,
    ) -> Data:
        """Evaluate the drift α(t, x). Through a codec, it is the decoded drift of the latents.

        Args:
            x: The states, (n, ...).
            t: One time, or one for each state, (n,). By default, each state's observed time.
            reverse: Whether to evaluate the drift of the reverse process, along its direction.
            condition: As for `trajectory`.
            covariates: As for `trajectory`.

        Returns:
            The drift per unit of the caller's time, with the type and shape of `x`.
        """
        if self.layout.categories and is_instance_of(x, "pandas.DataFrame"):
            raise UnsupportedError(
                f"The categorical feature {next(iter(self.layout.categories))!r} has no drift. "
                "Pass bridge.layout.read_features(x) to get the drift of its one-hot columns."
            )
        start = None if t is None else self.times[0]  # With `t`, the time column is not read.
        with adapt_to_shape(self, get_sample_shape(self, x)) as bridge:
            samples = read_observed_samples(bridge, x, start, condition, covariates, reverse)
            return self.layout.write_features(bridge.dynamics.compute_drift(samples, t, reverse), x)

    def volatility(self, x: Data, t: float) -> Data:
        """Evaluate the volatility σ(t, x). With conditions or a codec, use `part`.

        It is per square root of the caller's time. At an observed time, it is that of the interval
        that ends there.

        Args:
            x: The states, (n, ...), with d elements each.
            t: The time.

        Returns:
            The matrices (n, d, d), as a tensor if `x` is one, and otherwise as an array.
        """
        return self.layout.convert_array(compute_volatility(self, x, t), x)

    def log_prob(
        self,
        y: Data,
        source_log_prob: Callable[[Tensor], Tensor] | None = None,
        *,
        given: Data = None,
        **options: Any,
    ) -> Data:
        """Compute a log-density at time 1, in the data's units.

        With `source_log_prob`, it is the marginal density of a neural model's probability-flow ODE.
        With `given`, it is a mixture's transition density p(y | x).

        Args:
            y: Samples at time 1, (n, ...).
            source_log_prob: The source's log-density, as a function from a tensor (m, ...) to a
                tensor (m,). If the source is "noise", it defaults to that of N(0, I).
            given: The initial sample x of each of `y`, (n, ...), or one for all, (1, ...).
            **options: `condition`, `covariates`, `seed` and the solver options of `trajectory`, and
                the keywords below.

        Keyword Args:
            estimator (str): "exact" computes the divergence with one backward pass per dimension.
                "hutchinson" gives an unbiased estimate with one backward pass per probe.
            probe_count (int): The number of Hutchinson probes for each sample.

        Returns:
            The log-densities (n,) in nats, as a tensor if `y` is one, and otherwise as an array.
        """
        with adapt_to_shape(self, get_sample_shape(self, y)) as bridge:
            log_density = compute_log_prob(bridge, y, source_log_prob, given, **options)
        return self.layout.convert_array(log_density, y)

    def growth(
        self,
        x: Data,
        t: float | None = None,
        *,
        start: float | None = None,
        condition: Any = None,
        covariates: Any = None,
        seed: int | None = None,
    ) -> Data:
        """Compute each sample's expected number of descendants, after a fit with `unbalanced`.

        Args:
            x: The samples, (n, ...).
            t: The time at which descendants are counted. By default, the last time.
            start: The observed time of `x`. By default, it is read from the time column.
            condition: As for `trajectory`.
            covariates: As for `trajectory`.
            seed: The seed of the paths, which are sampled if `t` is more than one interval ahead.

        Returns:
            The expected counts (n,), as a tensor if `x` is one, and otherwise as an array.
        """
        if not self.growth_models:
            raise UnsupportedError("This bridge has no growth model. Fit with unbalanced=True.")
        samples = read_observed_samples(self, x, start, condition, covariates)
        t = self.times[-1] if t is None else t
        counts = compute_expected_descendants(self.dynamics, samples, t, seed)
        return self.layout.convert_array(counts, x)

    def plan(self, x: Data, y: Data, t: float | None = None, **options: Any) -> Data:
        """Estimate the transport plan between two sets of samples.

        Each of `x` is transported several times, and each result is assigned to its nearest
        neighbours in `y`. If `y` is earlier than `x`, the plan gives ancestors.

        Args:
            x: The samples to transport, (n, ...).
            y: The reference samples, (m, ...).
            t: The time of `y`. By default it is read from the time column, or is the last time.
            **options: `start`, `reverse`, `condition`, `covariates` and `seed`, as for
                `trajectory`, and `draws`, the number of paths from each of `x`. That is 256 by
                default, or as few as 8 for a large n.

        Returns:
            The matrix (n, m), whose rows sum to 1. Above 2²⁶ entries, it is a SciPy sparse array.
        """
        return estimate_plan(self, x, y, t, **options)

    def fates(self, x: Data, y: Data, labels: Any, t: float | None = None, **options: Any) -> Any:
        """Estimate fate probabilities, by summing `plan` over the samples of each label.

        Args:
            x: The samples to transport, (n, ...).
            y: The labelled reference samples, (m, ...).
            labels: The name of a column of `y`, or one label for each of its samples, (m,).
            t: As for `plan`.
            **options: As for `plan`.

        Returns:
            A data frame with a row for each of `x` and a column for each label.
        """
        return estimate_fates(self, x, y, labels, t, **options)

    def annotate(
        self,
        cells: Any,
        labels: str | None = None,
        *,
        ends: Data = None,
        start: float | None = None,
        condition: Any = None,
        covariates: Any = None,
        seed: int | None = None,
    ) -> Any:
        """Add velocities, growth rates and fates to an AnnData, as scVelo and CellRank read them.

        Args:
            cells: The AnnData, which is not modified.
            labels: The column whose values at the last time are the fates. By default, no fates.
            ends: The labelled cells of the last time. By default, those among `cells`.
            start: The observed time of `cells`. By default, it is read from the time column.
            condition: As for `trajectory`.
            covariates: As for `trajectory`.
            seed: The seed of the paths that estimate the fates.

        Returns:
            An annotated copy of `cells`.
        """
        from bridgematch.singlecell.annotation import annotate_cells  # It imports pandas.

        samples = read_cells(self, cells, start, condition, covariates)
        return annotate_cells(self.dynamics, cells, samples, labels, ends, seed)

    def encode(self, x: Tensor) -> Tensor:
        """Apply the bridge's codec, `standardise=true` and `pca`, if it has any.

        Args:
            x: Features (n, ...).

        Returns:
            The latents, on which a `part` operates.
        """
        return self.codec_transform.forward(x, 0.0)

    def decode(self, z: Tensor) -> Tensor:
        """Invert `encode`, as far as the codec allows.

        Args:
            z: Latents (n, ...).

        Returns:
            The features, in the data's units.
        """
        return self.codec_transform.inverse(z, 0.0)

    def part(
        self, condition: Any = None, start: float | None = None, covariates: Any = None
    ) -> "Bridge":
        """Extract the bridge of one condition and one interval, without the codecs.

        Args:
            condition: One class, if the bridge was fitted with classes.
            start: The observed time at which the interval starts. By default, the first.
            covariates: One value of the covariates, if the bridge was fitted with any.

        Returns:
            An unconditional bridge from time 0 to 1, between the latents of `encode`.
        """
        segment = extract_segment(self, condition, start, covariates)
        return Bridge(
            PiecewiseModel([[segment]]),
            Layout(segment.shape),
            self.settings,
            column_support=None if self.codecs or self.noise_source else self.column_support,
            traits=self.traits,
        )

    def to(self, device: str | torch.device) -> Self:
        """Move the computation to another device. Results still return to the input's device.

        Args:
            device: "cpu", "cuda", "cuda:N", or "auto" for CUDA if it is available.

        Returns:
            This bridge, which is modified in place.
        """
        device = resolve_device(device)
        self.piecewise_model = self.piecewise_model.to(device)
        self.codecs = [codec.to(device) for codec in self.codecs]
        return self

    def save(self, path: str | PathLike[str]) -> None:
        """Write the bridge atomically to one self-contained file, which `load` opens.

        Args:
            path: The file, or an existing directory in which to write `model.safetensors`.
        """
        write_model(resolve_model_path(path), *self.state())

    def export(self, what: str = "map") -> "torch.export.ExportedProgram":
        """Trace the bridge as a program that runs on the CPU without this package.

        With conditions, a time course or a noise source, export one `part`.

        Args:
            what: "map" for x → `transport(x)`, or "drift" for a neural model's (x, t) → α(t, x).

        Returns:
            A program for `torch.export.save`. It takes float32 features (n, ...) in the data's
            units, for any n, and the drift also takes times (n,).
        """
        return export_program(self, what)

    def state(self) -> State:
        """Return the whole bridge as a JSON header and a dictionary of tensors."""
        return get_bridge_state(self)

    @classmethod
    def from_state(
        cls, state: State, network: nn.Module | None = None, codec: Codec | None = None
    ) -> Self:
        """Rebuild a bridge from its `state`. `network` and `codec` are as for `load`."""
        return restore_bridge(cls, state, network, codec)

    @classmethod
    def from_model(cls, model: Model, shape: Sequence[int]) -> Self:
        """Wrap a `model` of samples of `shape` in a bridge that has no preprocessing."""
        segment = Segment(model, Scaling.create_identity(shape))
        return cls(PiecewiseModel([[segment]]), Layout(segment.shape), {})

    def replace_model(self, model: Model) -> Self:
        """Return a copy of this single-segment bridge that uses `model`."""
        segment = replace(self.first_segment, model=model)
        return replace(self, piecewise_model=PiecewiseModel([[segment]]))

    @property
    def dynamics(self) -> BridgeDynamics:
        """The view of this bridge that the single-cell analyses take."""
        return BridgeDynamics(self)
