"""Approximate search: each query examines only the rows that share a bucket with it.

1. A `partition`, which is a `spill_tree` or an `lsh` table, assigns rows and queries to buckets. Several are
   drawn, so that a neighbor that one round misses is found in another.
2. `buckets` is the filter that pushes those rows. Exact distances and top-k are those of exact search.
3. A `scanner` gives the points to partition, and scans buckets. `quantized_scanner` uses the int16 tile.
4. `tuning` finds the cheapest settings that reach a recall, and `search` builds and audits the filter.
"""

from knnkit.search.approximate.search import PARTITIONS, ApproximateSearch, Audit, audit_search

__all__ = ["PARTITIONS", "ApproximateSearch", "Audit", "audit_search"]
