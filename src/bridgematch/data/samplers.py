"""Training batches, from samples in memory, from generated pairs or from a stream.

A sampler couples a pool of samples at a time, and batches are consecutive slices of that pool. The
pool depends only on the position in the run, so a resumed run draws the same batches as an
uninterrupted one.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Generator, Tensor

from bridgematch.data.noise import NoiseSource
from bridgematch.data.prefetch import load_buffers
from bridgematch.data.streams import PairStream
from bridgematch.maths.couplings import (
    Coupling,
    EntropicCoupling,
    ExactCoupling,
    IndependentCoupling,
)
from bridgematch.maths.pairs import Pairs
from bridgematch.maths.time_grids import create_time_grid
from bridgematch.runtime.randomness import create_generator, sample_balanced_indices, sample_indices

MIN_POOL_SIZE = 2**15  # pairs in a pool that needs no OT solve
MIN_SHUFFLE_SIZE = 200  # Smaller data sets are sampled with replacement, which is faster.
MAX_FUSED_NUMEL = 2**19  # per side, in the batches of fused steps, which must stay in the cache
MAX_PAIRING_NUMEL = 2**26  # in the blocks that are solved at once, at 40 bytes each
CPU_SINKHORN_NUMEL = 2**17  # in one batched solve, which must stay in the CPU's cache
STREAM_REUSE_COUNT = 32  # draws of each streamed pair, since an OT solve costs more than a step
CONDITION_COST_RATIO = 100  # The bias of x_0 given the condition is about its reciprocal.


@dataclass(frozen=True)
class Pairing:
    """How unpaired samples are coupled. Published minibatch OT is one block at every step.

    With a condition c, the coupling is solved between the points (x_0, λc) and (x_1, λc), where
    λ² Var c = 100 Var x_1. It then exchanges only samples whose conditions are nearly equal.
    Otherwise x_0 would depend on c in training, though it does not when sampling.

    Args:
        coupling: the solver of one block.
        block: the number of samples per side in one solve.
        blocks: the number of solves in one pool.
        refresh: the number of batches after which the pool is solved again, or None for never.
    """

    coupling: Coupling = IndependentCoupling()
    block: int = 1024
    blocks: int = 1
    refresh: int | None = None

    def indices(self, x_0: Tensor, x_1: Tensor, generator: Generator) -> Tensor:
        """Couple random blocks of two unweighted, unconditional sample sets.

        Args:
            x_0: source samples, (n, ...).
            x_1: target samples, (m, ...).
            generator: the source of randomness.

        Returns:
            Source and target indices, (2, pair_count), in random order.
        """
        return self.build_pool(x_0, Pairs(x_0, x_1, False), generator)

    def indices_by_class(
        self, x_0: Tensor, x_1: Tensor, labels: Tensor, generator: Generator
    ) -> Tensor:
        """Like `indices`, within each class of `labels` (n,), which apply to both sides."""
        return self.build_pool(x_0, Pairs(x_0, x_1, False, labels=labels), generator)

    def build_pool(self, x_0: Tensor, pairs: Pairs, generator: Generator) -> Tensor:
        """Couple random blocks, within the labels and by the weights of `pairs`.

        Args:
            x_0: `pairs.x_0`, or fresh samples of a noise source.
            pairs: the target samples, with their labels, conditions and weights.
            generator: the source of randomness.

        Returns:
            Indices into `x_0` and `pairs.x_1`, (2, pair_count), in random order.
        """
        if pairs.labels is None:
            return self._couple_blocks(x_0, pairs, generator)
        parts, weight = [], pairs.get_weight(reverse=True)
        for label in pairs.labels.unique():
            members = (pairs.labels == label).nonzero()[:, 0]
            pair_count = -(-self.block * self.blocks * len(members) // len(pairs.labels))
            if weight is not None:
                fraction = float(weight[members].sum() / weight.sum())
                pair_count = round(self.block * self.blocks * fraction)
            if block := min(self.block, len(members), pair_count):
                pairing = replace(self, block=block, blocks=round(pair_count / block))
                group = pairs.select(members)
                parts.append(members[pairing._couple_blocks(x_0[members], group, generator)])
        return _shuffle_pool(parts, generator)

    def _couple_blocks(self, x_0: Tensor, pairs: Pairs, generator: Generator) -> Tensor:
        count, shape = self.block * self.blocks, (self.blocks, self.block)
        source_indices = _draw_source_indices(x_0, pairs, count, generator).view(shape)
        target_indices = pairs.sample_indices(True, count, generator).view(shape)
        blocks = _Blocks(x_0, pairs.x_1, pairs.condition, _compute_condition_scale(pairs))
        is_batched = type(self.coupling) is EntropicCoupling
        solve = self._solve_in_batches if is_batched else self._solve_separately
        return _shuffle_pool(solve(blocks, source_indices, target_indices, generator), generator)

    def _solve_in_batches(
        self, blocks: "_Blocks", rows: Tensor, columns: Tensor, generator: Generator
    ) -> list[Tensor]:
        assert isinstance(self.coupling, EntropicCoupling)
        max_numel = CPU_SINKHORN_NUMEL if blocks.x_0.is_cpu else MAX_PAIRING_NUMEL
        block_count, parts = max(1, max_numel // self._count_block_elements(blocks)), []
        for i, j in zip(rows.split(block_count), columns.split(block_count), strict=True):
            left, right = self.coupling.pair_blocks(*blocks.gather(i, j), generator)
            parts.append(torch.stack([i.gather(1, left), j.gather(1, right)]).flatten(1))
        return parts

    def _solve_separately(
        self, blocks: "_Blocks", rows: Tensor, columns: Tensor, generator: Generator
    ) -> list[Tensor]:
        def solve_block(i: Tensor, j: Tensor) -> Tensor:
            left, right = self.coupling(*blocks.gather(i, j), generator)
            return torch.stack([i[left], j[right]])

        # The exact solver draws no random numbers and releases the GIL, so it can use threads.
        max_blocks = MAX_PAIRING_NUMEL // self._count_block_elements(blocks)
        thread_count = min(torch.get_num_threads(), self.blocks, max_blocks)
        if type(self.coupling) is ExactCoupling and thread_count > 1:
            with ThreadPoolExecutor(thread_count) as workers:
                return [*workers.map(solve_block, rows, columns)]
        return [*map(solve_block, rows, columns)]

    def _count_block_elements(self, blocks: "_Blocks") -> int:
        """Return the size of one block's cost matrix and samples."""
        return self.block * (self.block + blocks.x_0[0].numel())


@dataclass(frozen=True)
class _Blocks:
    """The points that a coupling compares."""

    x_0: Tensor
    x_1: Tensor
    condition: Tensor | None
    condition_scale: float

    def gather(self, i: Tensor, j: Tensor) -> tuple[Tensor, Tensor]:
        """Return `x_0[i]` and `x_1[j]`. Both get the conditions of j, so their marginals match."""
        if self.condition is None or not self.condition_scale:
            return self.x_0[i], self.x_1[j]
        condition = self.condition[j].reshape(*j.shape, -1)
        condition = self.condition_scale * (condition - condition.mean(-2, keepdim=True))
        source, target = (x.reshape(*j.shape, -1) for x in (self.x_0[i], self.x_1[j]))
        return torch.cat([source, condition], -1), torch.cat([target, condition], -1)


def _compute_condition_scale(pairs: Pairs) -> float:
    """Return λ, or 0 if the condition is absent or constant."""
    if pairs.condition is None or (pairs.condition == pairs.condition[:1]).all():
        return 0.0
    variance_ratio = pairs.x_1.var(0).sum() / pairs.condition.var(0).sum()
    return float(CONDITION_COST_RATIO * variance_ratio) ** 0.5


def _draw_source_indices(x_0: Tensor, pairs: Pairs, count: int, generator: Generator) -> Tensor:
    """Draw by weight, unless `x_0` is a separate set of noise samples."""
    if len(x_0) != len(pairs.x_0):
        return sample_balanced_indices(x_0, count, generator)
    return pairs.sample_indices(False, count, generator)


def _shuffle_pool(parts: list[Tensor], generator: Generator) -> Tensor:
    pool = torch.cat(parts, 1)
    return pool[:, sample_balanced_indices(pool[0], pool.shape[1], generator)]


def _draw_with_same_label(labels: Tensor, indices: Tensor, generator: Generator) -> Tensor:
    """Return, for each of `indices`, a uniformly random index that has the same label."""
    sorted_labels, order = labels.sort(stable=True)
    start, end = (
        torch.searchsorted(sorted_labels, labels[indices], right=right) for right in (False, True)
    )
    draws = torch.randint(2**62, indices.shape, generator=generator, device=indices.device)
    return order[start + draws % (end - start)]


class PairSampler:
    """Draws batches from samples in memory.

    Args:
        pairs: the samples. Each is drawn in proportion to its weight, if it has one.
        pairing: how unpaired samples are coupled. The default is the independent coupling.
        noise: a source that replaces `pairs.x_0`. It is sampled for each batch, or with a
            `pairing` for each pool. `pairs.x_0` is redrawn from it at each `advance`.
    """

    def __init__(
        self, pairs: Pairs, pairing: Pairing | None = None, noise: NoiseSource | None = None
    ) -> None:
        if pairs.paired or (pairing and isinstance(pairing.coupling, IndependentCoupling)):
            pairing = None
        self.pairs, self.pairing, self.noise = pairs, pairing, noise
        self.pool_index = self.rank = self.advance_count = 0
        self._pool: Tensor | None = None
        self._pool_source: Tensor | None = None  # the samples that `_pool[0]` indexes

    def prepare(self, device: torch.device, rank: int) -> None:
        """Move the samples to `device`, in the training process whose global rank is `rank`."""
        self.pairs, self._pool, self.rank = self.pairs.to(device), None, rank
        self.noise = self.noise and self.noise.to(device)
        if self.advance_count:  # The run was resumed.
            self._redraw_source(self.advance_count)

    def advance(self) -> None:
        """Replace `pairs` by fresh samples, if the source has any."""
        self._pool = None
        self.advance_count += 1
        self._redraw_source(self.advance_count)

    def draw_pairs(self, size: int, position: int, generator: Callable[..., Generator]) -> Pairs:
        """Draw one batch.

        Args:
            size: the number of pairs.
            position: the index of the batch in the run.
            generator: returns a seeded generator for a purpose, such as `("pool", 3)`.

        Returns:
            Coupled pairs with their labels and conditions. If the data has a `path`, they are
            states of that path, with their times `t`.
        """
        pool_index, batch_index = divmod(position, self._count_pool_batches(size))
        if pool_index != self.pool_index:
            self.pool_index = pool_index
            self._discard_pool()
        if self._pool is None or self._pool_source is None:
            pool_generator = generator("pool", pool_index)
            self._pool_source = self._draw_pool_source(pool_generator)
            pool = self._build_pool(self._pool_source, size, pool_generator)
            # The first `size` pairs are repeated at the end, so that every batch is one slice.
            wrapped = torch.arange(pool.shape[1] + size, device=pool.device) % pool.shape[1]
            self._pool = pool[:, wrapped]
        start, pairs = batch_index * size % (self._pool.shape[1] - size), self.pairs
        i, j = self._pool[:, start : start + size].unbind()
        if pairs.path is not None:
            x_t = pairs.path[j, i]
            return Pairs(x_t, x_t, condition=pairs.get_condition(i), t=self._path_times[j])
        if self.noise and not self.pairing:
            x_0 = self.noise.sample(size, generator("noise", position))
        else:
            x_0 = self._pool_source.index_select(0, i)
        x_1, labels = pairs.x_1.index_select(0, j), pairs.labels
        labels = None if labels is None else labels[j]
        return Pairs(x_0, x_1, labels=labels, condition=pairs.get_condition(j))

    def count_available_batches(self, size: int, position: int) -> int:
        """Return how many batches of `size` pairs may be drawn at once, from `position` on."""
        return max(1, MAX_FUSED_NUMEL // (size * self.pairs.x_0[0].numel()))

    def get_state(self) -> list[int]:
        """Return the counters that a checkpoint stores."""
        return [self.advance_count] if self.noise else []

    def load_state(self, state: list[int]) -> None:
        """Restore the counters from `get_state`, before `prepare` is called."""
        self.advance_count = int(state[0]) if state else 0

    @cached_property
    def _path_times(self) -> Tensor:
        assert self.pairs.path is not None
        return self.pairs.path.new_tensor(create_time_grid(len(self.pairs.path) - 1))

    def _discard_pool(self) -> None:
        self._pool = None

    def _draw_pool_source(self, generator: Generator) -> Tensor:
        if not (self.noise and self.pairing):
            return self.pairs.x_0
        count = len(self.pairs.x_0)
        if self.pairs.labels is None:  # Each block gets its own noise, if memory allows.
            max_count = max(count, MAX_PAIRING_NUMEL // self.noise.mean.numel())
            count = min(self.pairing.block * self.pairing.blocks, max_count)
        return self.noise.sample(count, generator)

    def _redraw_source(self, index: int) -> None:
        """Replace the source samples, from which iterative matching generates its pairs."""
        if noise := self.noise:
            generator = create_generator(
                noise.seed, "source", self.rank, index, device=noise.mean.device
            )
            self.pairs = replace(self.pairs, x_0=noise.sample(len(self.pairs.x_0), generator))

    def _count_pool_batches(self, size: int) -> int:
        """Without a pairing, a pool covers every sample, which lowers the gradient noise."""
        if self.pairing is None:
            return max(1, max(MIN_POOL_SIZE, len(self.pairs.x_0), len(self.pairs.x_1)) // size)
        return self.pairing.refresh or 2**62

    def _build_pool(self, x_0: Tensor, size: int, generator: Generator) -> Tensor:
        """Return source and target indices (2, pair_count); for a path, sample and time indices."""
        pairs, count = self.pairs, size * self._count_pool_batches(size)
        if self.pairing is not None:
            return self.pairing.build_pool(x_0, pairs, generator)

        def draw_uniform(x: Tensor) -> Tensor:
            draw = sample_balanced_indices if len(x) > MIN_SHUFFLE_SIZE else sample_indices
            return draw(x, count, generator)

        def draw_side(reverse: bool) -> Tensor:
            if pairs.get_weight(reverse) is None:
                return draw_uniform(pairs.origin(reverse))
            return pairs.sample_indices(reverse, count, generator)

        i = draw_side(reverse=False)
        if pairs.path is not None:
            return torch.stack([i, draw_uniform(pairs.path)])
        if pairs.paired:
            return torch.stack([i, i])
        if pairs.labels is None:
            return torch.stack([i, draw_side(reverse=True)])
        partners = _draw_with_same_label(pairs.labels, i, generator)
        # The weights of labelled pairs are those of their targets.
        return torch.stack([i, partners] if pairs.get_weight(True) is None else [partners, i])


class StreamSampler(PairSampler):
    """Draws batches from a stream, and reads its next buffer whenever a pool is used up.

    Args:
        pairs: the first buffer.
        stream: the later buffers.
        pairing: see `PairSampler`.
        noise: see `PairSampler`.
    """

    def __init__(
        self,
        pairs: Pairs,
        stream: PairStream,
        pairing: Pairing | None = None,
        noise: NoiseSource | None = None,
    ) -> None:
        super().__init__(pairs, pairing, noise)
        self.stream, self.buffer_size = stream, max(len(pairs.x_0), len(pairs.x_1))
        self.buffers_read = 0
        self._buffers: Iterator[Pairs] = iter(())

    def prepare(self, device: torch.device, rank: int) -> None:
        """Open the stream. A resumed run reads the buffer that it was using again."""
        super().prepare(device, rank)
        is_resumed = self.buffers_read > 0
        self.buffers_read -= is_resumed
        self._buffers = load_buffers(self.stream, self.buffers_read, rank, device)
        if is_resumed:
            self.advance()

    def advance(self) -> None:
        """Replace `pairs` by the stream's next buffer."""
        self.pairs, self._pool, self._pool_source = next(self._buffers), None, None
        self.buffers_read += 1
        self._redraw_source(self.buffers_read)

    def count_available_batches(self, size: int, position: int) -> int:
        """Stop at the end of the buffer, so that a checkpoint records the stream's position."""
        batch_count = self._count_pool_batches(size)
        remaining = batch_count - position % batch_count
        return min(super().count_available_batches(size, position), remaining)

    def get_state(self) -> list[int]:
        """Return the counters that a checkpoint stores."""
        return [self.pool_index, self.buffers_read]

    def load_state(self, state: list[int]) -> None:
        """Restore the counters from `get_state`, before `prepare` is called."""
        self.pool_index, self.buffers_read = map(int, state)

    def _discard_pool(self) -> None:
        self.advance()

    def _count_pool_batches(self, size: int) -> int:
        if self.pairing is None:
            return max(1, self.buffer_size // size)
        return self.pairing.refresh or max(1, STREAM_REUSE_COUNT * self.buffer_size // size)
