"""Image grids: inputs above their outputs, and trajectories over time."""

import math
from collections.abc import Callable, Sequence
from itertools import cycle

import torch
from matplotlib.figure import Figure
from torch import Tensor

from bridgematch.bridges.bridge import Bridge
from bridgematch.data.images.writer import create_preview
from bridgematch.data.snapshots import Marginals, Snapshot
from bridgematch.evaluation.plots.style import FOREGROUND_COLOUR
from bridgematch.evaluation.sampling import select_initial_samples
from bridgematch.runtime.randomness import create_generator

INPUT_COUNT, OUTPUTS_PER_INPUT = 12, 3
TRAJECTORY_COUNT, TIME_COUNT = 2, 9


def concatenate_images(images: Tensor) -> Tensor:
    """Join images `(n, channels, height, width)` horizontally, with white gaps between them."""
    return torch.cat(list(torch.nn.functional.pad(images.float(), (1, 1, 0, 0), value=1)), 2)


def plot_image_grid(rows: Sequence[tuple[str, Tensor]], headings: Sequence[str] = ()) -> Figure:
    """Draw a grid of images.

    Args:
        rows: For each row, its label and its images `(n, channels, height, width)` in [0, 1].
        headings: The column labels, if any.
    """
    column_count = len(rows[0][1])
    figure_size = 0.8 * column_count + 1.1, 0.82 * len(rows) + 0.3 * bool(headings)
    figure = Figure(figsize=figure_size, layout="constrained")
    all_axes = figure.subplots(len(rows), squeeze=False)[:, 0]
    for axes, (label, images) in zip(all_axes, rows, strict=True):
        preview = create_preview(concatenate_images(images))
        axes.imshow(preview, cmap="gray", vmin=0, vmax=255, extent=(0, column_count, 0, 1))
        axes.set_ylabel(label, rotation=0, ha="right", va="center", color=FOREGROUND_COLOUR)
        axes.set(xticks=[], yticks=[], frame_on=False)
    all_axes[0].set_xticks([i + 0.5 for i in range(len(headings))], headings, fontsize=8)
    all_axes[0].tick_params(top=False, bottom=False, labeltop=True, labelbottom=False)
    return figure


def plot_image_figures(
    bridge: Bridge,
    held_out: Marginals,
    seed: int,
    decode: Callable[[Tensor], Tensor] | None = None,
) -> dict[str, Figure]:
    """Draw the figures of an image run.

    Args:
        bridge: A bridge between images, or between their precomputed latents.
        held_out: The samples, of which `INPUT_COUNT` are shown.
        seed: The sampler's seed.
        decode: Maps the bridge's outputs to images, if those are precomputed latents.

    Returns:
        "samples", which shows several outputs for each input; and "strip", which shows
        trajectories of X_t and, for a finite β, of the underlying process Y_t.
    """
    inputs = select_shown_inputs(bridge, held_out, INPUT_COUNT)
    # Each input has a bridge between latents, which differs only if the model is conditional.
    conditions = [None] if inputs.condition is None else inputs.condition
    latent_bridges = [bridge.part(condition) for condition in conditions]

    @torch.no_grad()
    def decode_latents(z: Tensor) -> Tensor:
        return decode(bridge.decode(z).float()) if decode else bridge.decode(z)

    def transport_latents(output_seed: int) -> Tensor:
        parts = zip(latent_bridges, z.tensor_split(len(latent_bridges)), strict=True)
        return torch.cat([part.transport(latents, seed=output_seed) for part, latents in parts])

    if bridge.noise_source:
        count = INPUT_COUNT if inputs.condition is None else len(inputs)
        shape = count, *latent_bridges[0].layout.shape
        z = torch.randn(shape, generator=create_generator(seed, "figure"))
        rows = [("noise", decode_latents(z))]
    else:
        z = bridge.encode(inputs.x)
        rows = [("input", decode_latents(z) if decode else inputs.x)]
        rows += [("reconstructed", decode_latents(z))] if bridge.codecs else []
    outputs = [transport_latents(seed + i) for i in range(OUTPUTS_PER_INPUT)]
    if torch.equal(outputs[0], outputs[1]):  # The sampler is deterministic.
        rows += [("output", decode_latents(outputs[0]))]
    else:
        rows += [(f"output {i + 1}", decode_latents(y)) for i, y in enumerate(outputs)]

    times, trajectory_rows = torch.linspace(0, 1, TIME_COUNT).tolist(), []
    has_underlying = math.isfinite(bridge.settings.get("beta", math.inf))
    processes = {"$X_t$": False, "$Y_t$": True} if has_underlying else {"$X_t$": False}
    for i, (start, part) in enumerate(zip(z[:TRAJECTORY_COUNT], cycle(latent_bridges))):
        for label, underlying in processes.items():
            states = part.trajectory(start[None], times, seed=seed + i, underlying=underlying)
            trajectory_rows.append((label, decode_latents(states[:, 0])))
    return {
        "samples": plot_image_grid(rows, [str(c) for c in conditions if c is not None]),
        "strip": plot_image_grid(trajectory_rows, [f"t = {t:.3g}" for t in times]),
    }


def select_shown_inputs(bridge: Bridge, held_out: Marginals, count: int) -> Snapshot:
    """Return at most `count` source samples, with the target's classes if there are any."""
    source, target = held_out.snapshots[0], held_out.snapshots[-1]
    if source.condition is None:
        return source.select_samples(torch.arange(min(count, len(source))))
    generator = create_generator(0, "figure")
    reference = target.draw_samples(min(count, len(target)), generator)
    return select_initial_samples(bridge, source, reference, generator)
