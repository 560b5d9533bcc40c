"""Data sets for tests of streams, in an importable module so that `_target_` finds them."""

import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset


class AugmentedDataset(Dataset):
    """One point and a label. All its variance is augmentation, from the global generators."""

    def __init__(self, std, length=10**12):
        self.std, self.length, self.read_count = std, length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read_count += 1
        return 5 + self.std * torch.tensor([np.random.randn(), random.gauss()]), "label"


class EndlessDataset(IterableDataset):
    def __init__(self, std):
        self.std = std

    def __iter__(self):
        while True:
            yield from self.std * torch.randn(100, 2)


class LabelledDataset(Dataset):
    """Mappings whose sample is N(±3, 0.25), by their label."""

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        sample = 0.5 * torch.randn(1) + (3 if index % 2 else -3)
        return {"x": sample, "label": "high" if index % 2 else "low"}
