"""An endless sequence of training samples. It depends on the pool and the seed, but never on the docids."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from bmi_plugin.adapters.sampling.pool import SamplePool
from bmi_plugin.storage.arrays import RaggedArray

_BATCHES_PER_BLOCK, _MAX_BLOCK_SIZE = 32, 2**15  # the samples of a block are drawn together


class _Block(NamedTuple):
    number: int
    pool_indices: np.ndarray  # [samples]
    token_ids: RaggedArray


class _Epochs:
    """An endless sequence of permutations of `indices`, with random access."""

    def __init__(self, indices: np.ndarray, seed: Sequence[int]) -> None:
        self._indices, self._seed = indices, seed
        self._epoch, self._permutation = -1, indices

    def read_range(self, start: int, stop: int) -> np.ndarray:
        parts = [self._indices[:0]]
        while start < stop:
            epoch, offset = divmod(start, len(self._indices))
            if epoch != self._epoch:
                self._permutation = np.random.default_rng([*self._seed, epoch]).permutation(self._indices)
                self._epoch = epoch
            parts.append(self._permutation[offset : offset + stop - start])
            start += len(parts[-1])
        return np.concatenate(parts)


def resolve_query_share(is_query: np.ndarray, query_share: float | None) -> float:
    """Return `query_share`, or the mean of `is_query` [samples] if it is None or the samples are all of one kind."""
    pool_share = float(is_query.mean())
    return pool_share if query_share is None or pool_share in (0, 1) else query_share


class SampleStream:
    """Each position is a function of `seed`, so that a run resumes, and processes take shards, without any state.

    `query_share` is the fraction of samples that are not spans. It defaults to their fraction of `epoch_indices`,
    which defaults to the whole pool. With `sorts_by_length`, a batch has samples of similar length.
    """

    def __init__(
        self,
        pool: SamplePool,
        batch_size: int,
        seed: Sequence[int],
        query_share: float | None = None,
        epoch_indices: np.ndarray | None = None,
        sorts_by_length: bool = False,
    ) -> None:
        self.pool, self._batch_size, self._seed, self._sorts_by_length = pool, batch_size, seed, sorts_by_length
        indices = np.arange(len(pool)) if epoch_indices is None else epoch_indices
        is_query = pool.is_query[indices]
        self._queries, self._spans = _Epochs(indices[is_query], [*seed, 1]), _Epochs(indices[~is_query], [*seed, 2])
        self.query_share = resolve_query_share(is_query, query_share)
        self._block_size = batch_size * max(1, min(_BATCHES_PER_BLOCK, _MAX_BLOCK_SIZE // batch_size))
        self._block: _Block | None = None

    def iterate_batches(self) -> Iterator[np.ndarray]:
        """Yield the positions of each batch."""
        return (np.arange(start, start + self._batch_size) for start in count(0, self._batch_size))

    def get_pool_indices(self, positions: np.ndarray) -> np.ndarray:
        """Return the index in `pool` of the sample at each of `positions`, which belong to one batch."""
        return self._get_block(positions).pool_indices[positions % self._block_size]

    def get_token_ids(self, positions: np.ndarray) -> RaggedArray:
        """Return the token ids of the samples at `positions`, which belong to one batch."""
        return self._get_block(positions).token_ids[positions % self._block_size]

    def _get_block(self, positions: np.ndarray) -> _Block:
        block_index = int(positions[0]) // self._block_size
        if self._block is None or self._block.number != block_index:
            self._block = self._draw_block(block_index)
        return self._block

    def _draw_block(self, block_index: int) -> _Block:
        rng = np.random.default_rng([*self._seed, 3, block_index])
        start, stop = block_index * self._block_size, (block_index + 1) * self._block_size
        query_start, query_stop = round(start * self.query_share), round(stop * self.query_share)
        queries = self._queries.read_range(query_start, query_stop)
        indices = rng.permutation(np.r_[queries, self._spans.read_range(start - query_start, stop - query_stop)])
        token_ids = self.pool.draw_token_ids(indices, rng)
        if not self._sorts_by_length:
            return _Block(block_index, indices, token_ids)
        order = rng.permutation(token_ids.lengths.argsort(kind="stable").reshape(-1, self._batch_size)).ravel()
        return _Block(block_index, indices[order], token_ids[order])
