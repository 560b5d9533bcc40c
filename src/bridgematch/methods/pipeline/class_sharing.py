"""When the segments of all classes share one network, and their samples as one training set."""

import torch
from torch.nn import functional

from bridgematch.bridges.bridge import Bridge
from bridgematch.bridges.neural import NeuralModel
from bridgematch.conditioning.base import Conditions
from bridgematch.conditioning.network import NetworkConditions
from bridgematch.errors import UnsupportedError
from bridgematch.maths.pairs import Pairs
from bridgematch.methods.neural.settings import NeuralSettings
from bridgematch.methods.settings import MethodSettings
from bridgematch.nn.unet import is_pretrained
from bridgematch.runtime.randomness import create_generator, sample_balanced_indices


def has_built_in_network(settings: MethodSettings) -> bool:
    """Return whether `settings` select a neural method with a built-in or diffusers network."""
    if not isinstance(settings, NeuralSettings) or settings.network == "custom":
        return False
    return isinstance(settings.network, str) or is_pretrained(settings.network)


def can_share_network(settings: MethodSettings) -> bool:
    """Return whether the segments of all groups can share one built-in network."""
    is_shareable = isinstance(settings, NeuralSettings) and settings.can_share_network
    return is_shareable and has_built_in_network(settings)


def count_shared_classes(
    settings: MethodSettings, conditions: Conditions | None, start: Bridge | None
) -> int:
    """Count the groups whose segments share one network.

    Args:
        settings: the method's settings.
        conditions: the fitted conditions, if there are any.
        start: the bridge to fine-tune, if there is one.

    Returns:
        The number of groups, or 0 if each group has its own model.
    """
    if isinstance(conditions, NetworkConditions):
        return 0
    count = len(conditions.group_names) if conditions else 0
    count = count if count > 1 and can_share_network(settings) else 0
    if start is None:
        return count
    model = start.piecewise_model.segments[0][0].model
    if not (isinstance(model, NeuralModel) and model.label is not None):
        return 0
    if not count:
        raise UnsupportedError(
            "start_from has one network for all classes. Give the same condition, and leave out "
            "one_network=false, patch, anchor and mix."
        )
    return count


def pool_classes(class_pairs: list[Pairs], class_count: int, seed: int) -> list[Pairs]:
    """Merge the samples of all classes, with each one's class as its label and its condition.

    Within a class, the shorter side is repeated to the length of the longer.

    Args:
        class_pairs: the samples of each class in turn, with one entry for each interval.
        class_count: the number of classes, or 0 to return `class_pairs` unchanged.
        seed: the seed of the repeats.

    Returns:
        One entry for each interval.
    """
    if not class_count:
        return class_pairs
    interval_count, generator = len(class_pairs) // class_count, create_generator(seed, "classes")

    def label_pairs(label: int, pairs: Pairs) -> Pairs:
        count = max(len(pairs.x_0), len(pairs.x_1))
        x_0, x_1 = (
            x if len(x) == count else x[sample_balanced_indices(x, count, generator)] for x in pairs
        )
        labels = torch.full((count,), label)
        condition = functional.one_hot(labels, class_count).float()
        return Pairs(x_0, x_1, pairs.paired, labels=labels, condition=condition)

    return [
        Pairs.concatenate(
            [label_pairs(*entry) for entry in enumerate(class_pairs[i::interval_count])]
        )
        for i in range(interval_count)
    ]
