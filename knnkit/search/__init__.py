"""Nearest-neighbor search.

1. `rows` stores a copy of the training rows, dense or sparse, and `duplicates` groups the identical ones.
2. One of the `filters` prunes most rows for each query, with fast arithmetic and a proved bound.
3. The remaining candidates get exact float64 distances, and are sorted into `neighbor_lists`.
4. Those give the k nearest rows or, counted by a key such as the class, the `neighbor_counts` for voting.

`pipeline` runs steps 2 and 3 on batches of queries in threads, so no queries × rows matrix ever exists.
`index` is the interface to all of it.
"""

from knnkit.search.index import NeighborIndex
from knnkit.search.pairs import nearest, sparse_distances

__all__ = ["NeighborIndex", "nearest", "sparse_distances"]
