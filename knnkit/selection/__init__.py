"""Forward feature selection.

`selector` is the estimator. It chooses the `candidates` and runs the `sequential` search, which scores each
column that it could add by one of the `objectives`.

`leave_one_out` computes the results behind those scores, for many candidates in one neighbor search. The rows
go into a `kd_tree` of the selected columns, and the candidates into `blocks` of eight vector lanes. For each
row, `traversal` visits the tree nearest first, and `top_k` adds each candidate's term and keeps its k nearest
rows, until the `bounds` exclude all others. `scoring` then counts the votes.
"""

from knnkit.selection.selector import ForwardSelector

__all__ = ["ForwardSelector"]
