"""The colours and styling that all figures share. None uses pyplot, which has global state."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bridgematch.io.atomic import replace_atomically

SOURCE_COLOUR = "#2a6fbb"
TARGET_COLOUR = "#e08214"
GENERATED_COLOUR = "#1b9e77"
FOREGROUND_COLOUR = "#30343b"


def style_axes(axes: Axes, title: str = "") -> None:
    """Give `axes` a left-aligned `title`, small tick labels, and no top or right border."""
    axes.set_title(title, loc="left", fontsize=11, color=FOREGROUND_COLOUR, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8, colors=FOREGROUND_COLOUR)


def save_figure(figure: Figure, path: Path) -> Path:
    """Write a figure atomically.

    Args:
        figure: the figure. With fixed margins it is rendered once, and with a layout engine three
            times.
        path: the output file.

    Returns:
        `path`.
    """
    with replace_atomically(path) as temporary_path:
        # Axes of equal aspect can push their titles past the edge, even in a constrained layout.
        figure.savefig(temporary_path, dpi=130, bbox_inches=figure.get_layout_engine() and "tight")
    return path
