"""The input and the result of one invocation of a command, or of one job of a sweep."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bridgematch.errors import InputError
from bridgematch.runs.outputs import generate_directory_name
from bridgematch.schema import Config, ExpandedPath, Settings


class CommandSettings(Settings):
    """The keys that every command has."""

    device: str
    output: ExpandedPath | None
    overwrite: bool


@dataclass(frozen=True)
class Job:
    """A composed config, with the context that Hydra provided.

    Attributes:
        config: The resolved config, as plain values.
        explicit_keys: The dotted keys, to two levels, that the user's overrides or files set.
        arguments: Command-line arguments that would start this job again.
        instantiate: A function of a key and its node, which builds the node's `_target_`.
        sweep_directory: This job's subdirectory, if the job is part of a sweep.
        launch_id: In a sweep, an identifier that is unique to this job and survives a requeue.
        config_directories: The user's config directories, such as `--config-dir`.
    """

    config: Config
    explicit_keys: frozenset[str]
    arguments: Sequence[str]
    instantiate: Callable[[str, Config], Any]
    sweep_directory: Path | None = None
    launch_id: str | None = None
    config_directories: Sequence[Path] = ()

    def get_output_directory(self, output: Path | None, label: str) -> Path:
        """Return the sweep's subdirectory, or else `output`, or else a new name with `label`."""
        return self.sweep_directory or output or generate_directory_name(label)

    def instantiate_targets(self, node: Any, path: Sequence[str | int] = ()) -> Any:
        """Build each `_target_` under `node`.

        `node` may come from a stored run, which must not cause an import. A target is therefore
        built only if this job's config has an identical node at the same position.

        Args:
            node: A config, or a part of one.
            path: The keys and indices that lead to `node` from the root of the config.

        Returns:
            A copy of `node` in which objects replace the mappings that have a `_target_`.
        """
        if isinstance(node, list):
            return [self.instantiate_targets(item, (*path, i)) for i, item in enumerate(node)]
        if not isinstance(node, dict):
            return node
        if "_target_" not in node:
            return {key: self.instantiate_targets(item, (*path, key)) for key, item in node.items()}
        key = ".".join(map(str, path))
        if node != get_nested_value(self.config, path):
            raise InputError(
                f"The run has a custom {key}, {node['_target_']!r:.80}. A run directory cannot "
                "cause an import, so give it again, with the arguments that started the run."
            )
        return self.instantiate(key, node)


@dataclass(frozen=True)
class JobResult:
    """What a finished job reports to a sweep.

    Attributes:
        metrics: The values for the job's row in the sweep's tables.
        objective: The value or values that Hydra's sweeper optimises.
        is_main_process: False on the other ranks of a distributed job, which report no row.
    """

    metrics: Config = field(default_factory=dict)
    objective: float | list[float] | None = None
    is_main_process: bool = True


def get_nested_value(config: Any, path: Sequence[str | int]) -> Any:
    """Return the value that the keys and indices of `path` lead to, or None if there is none."""
    try:
        for key in path:
            config = config[key]
    except (LookupError, TypeError):
        return None
    return config
