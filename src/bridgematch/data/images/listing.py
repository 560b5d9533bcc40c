"""List the images of a directory, an `.npz` file or an IDX file."""

import gzip
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridgematch.data.condition_values import find_unique_labels, format_label
from bridgematch.data.images.image_set import ImageSet
from bridgematch.errors import InputError, add_error_context, lookup_option
from bridgematch.io.images.files import SUFFIXES
from bridgematch.io.images.raster import PIXEL_TYPES

DECODING_ERRORS = (
    ValueError,
    EOFError,
    struct.error,
    zlib.error,
    zipfile.BadZipFile,
    gzip.BadGzipFile,
)


def open_images(
    path: Path,
    selected_label: object = None,
    label_array_name: str = "labels",
    exclude: Path | None = None,
) -> ImageSet:
    """List the images of a directory or a file, without decoding them.

    Args:
        path: A directory, with its subdirectories and links; an image; an `.npz` or IDX file.
        selected_label: The label of the images to select from an array file, or None for all.
        label_array_name: The array that holds the labels.
        exclude: A file or subdirectory to skip, such as the output directory.

    Returns:
        The images, sorted by name for a directory and in stored order for a file.
    """
    with add_error_context(path):
        if not path.exists():
            raise InputError("no such file or directory.")
        if path.is_dir() or path.suffix.lower() in SUFFIXES:
            if selected_label is not None:
                raise InputError(
                    "has no labels to select by. Give the path of the class's subdirectory."
                )
            if not path.is_dir():
                return ImageSet([path.name], [path])
            names = sorted(_list_image_names(path, exclude and exclude.resolve()))
            if not names:
                raise InputError(f"holds no images ({', '.join(SUFFIXES)}).")
            return ImageSet(names, [path / name for name in names])
        arrays = _read_arrays(path)
        images = lookup_option("array", "images", arrays)
        if images.ndim not in (3, 4) or 0 in images.shape:
            raise InputError("its images must be of shape (n, height, width[, channels]).")
        if images.dtype.name not in PIXEL_TYPES:
            raise InputError(f"its images are {images.dtype}, not one of {', '.join(PIXEL_TYPES)}.")
        indices = (
            np.arange(len(images))
            if selected_label is None
            else _find_label_indices(arrays, label_array_name, selected_label)
        )
        return ImageSet(
            [f"{index:05}.png" for index in indices], [images[index] for index in indices]
        )


def read_image_labels(path: Path, names: Sequence[str], condition: str) -> NDArray[Any]:
    """Read the class of each image that `open_images` listed.

    Args:
        path: The directory or the array file that was listed.
        names: The images' names.
        condition: "directory", to use each image's top-level subdirectory; or, for an array file,
            the name of a label array.

    Returns:
        The labels `(n,)`.
    """
    with add_error_context(path):
        if not path.is_dir() and path.suffix.lower() not in SUFFIXES:
            arrays = _read_arrays(path)
            labels, indices = _read_label_array(arrays, condition)
            return np.asarray(labels)[indices][[int(Path(name).stem) for name in names]]
        if condition != "directory":
            raise InputError(f"has no array {condition!r}. Use data.condition=directory.")
        if unlabelled := [name for name in names if "/" not in name]:
            raise InputError(
                f"{unlabelled[0]} is in no subdirectory, so data.condition=directory gives it no "
                "class. Move it into its class's subdirectory."
            )
        return np.array([name.partition("/")[0] for name in names])


def _read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    try:
        if path.suffix.lower() == ".npz":
            return dict(np.load(path, allow_pickle=False))
        return _read_idx_arrays(path)
    except InputError:
        raise
    except DECODING_ERRORS as error:
        raise InputError("is corrupt, or not an .npz or IDX file of images.") from error


def _list_image_names(
    directory: Path, exclude: Path | None, ancestors: tuple[Path, ...] = ()
) -> Iterator[str]:
    """Yield relative POSIX paths. A link to a directory is followed, unless it forms a cycle."""
    ancestors = (*ancestors, directory.resolve())
    for path in directory.iterdir():
        # Hidden files include the "._name.jpg" companions that macOS leaves on other disks.
        if path.name.startswith("."):
            continue
        if path.is_dir():
            resolved = path.resolve()
            if resolved != exclude and not any(a.is_relative_to(resolved) for a in ancestors):
                yield from (f"{path.name}/{n}" for n in _list_image_names(path, exclude, ancestors))
        elif path.suffix.lower() in SUFFIXES and ancestors[-1] / path.name != exclude:
            yield path.name


def _read_idx_arrays(path: Path) -> dict[str, NDArray[Any]]:
    def read_idx(file: Path) -> NDArray[np.uint8]:
        data = (
            gzip.decompress(file.read_bytes())
            if file.suffix.lower() == ".gz"
            else file.read_bytes()
        )
        if data[:3] != b"\0\0\x08" or len(data) < 4:
            raise InputError(
                f"has an unsupported format. Give a directory, an .npz file, an IDX file of bytes, "
                f"or one of {', '.join(SUFFIXES)}."
            )
        shape = struct.unpack_from(f">{data[3]}I", data, 4)
        return np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)

    labels_path = path.with_name(path.name.replace("images", "labels").replace("idx3", "idx1"))
    return {"images": read_idx(path)} | (
        {"labels": read_idx(labels_path)} if labels_path != path and labels_path.exists() else {}
    )


def _read_label_array(arrays: dict[str, NDArray[Any]], label_array_name: str) -> tuple[Any, Any]:
    """Return the distinct labels of a label array, and each image's index among them."""
    labels, label_indices = find_unique_labels(
        lookup_option("array", label_array_name, arrays).ravel()
    )
    if len(label_indices) != len(arrays["images"]):
        raise InputError(
            f"has {len(arrays['images'])} images, but {len(label_indices)} {label_array_name}."
        )
    return labels, label_indices


def _find_label_indices(
    arrays: dict[str, NDArray[Any]], label_array_name: str, selected_label: object
) -> NDArray[np.intp]:
    """Return the indices of the images whose label, or its entry in `class_names`, is selected."""
    labels, label_indices = _read_label_array(arrays, label_array_name)
    index_by_label = {label: index for index, label in enumerate(labels)}
    class_names: Any = arrays.get("class_names", []) if label_array_name == "labels" else []
    index_by_class_name = {
        str(name): index_by_label[str(label)]
        for label, name in enumerate(class_names)
        if str(label) in index_by_label
    }
    selected_index = lookup_option(
        "label", format_label(selected_label), index_by_class_name | index_by_label
    )
    return np.flatnonzero(label_indices == selected_index)
