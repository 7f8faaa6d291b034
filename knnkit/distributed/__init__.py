"""Exact search on a Dask cluster, for training rows that one machine cannot hold.

1. Workers read the `files`, or compute the chunks of Dask arrays, into `blocks`, and report their metadata.
2. The blocks on one worker become a `shard`: an ordinary `NeighborIndex`, built once.
3. The `index` sends batches of queries to every shard, and merges their neighbor counts.
4. The `classifier` votes on the merged counts, with the code that votes on one machine.

Only metadata, column statistics, queries and neighbor counts reach the client. docs/dask.md is the manual.
"""

from importlib.util import find_spec

if find_spec("distributed") is None:
    raise ImportError('knnkit.distributed requires Dask. In the knnkit directory, run: pip install ".[dask]"')

from knnkit.distributed.classifier import DaskKNNClassifier
from knnkit.distributed.connection import connect, fit_on_cluster
from knnkit.distributed.files import TrainingFiles

__all__ = ["DaskKNNClassifier", "TrainingFiles", "connect", "fit_on_cluster"]
