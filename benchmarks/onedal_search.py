"""Times oneDAL's brute-force search. It runs as a script, in an environment with scikit-learn-intelex.

The arguments are a directory that holds `input.npz`, and k. It writes `output.npz` there.
"""

import sys
import time
from pathlib import Path

import numpy as np
from sklearnex.neighbors import NearestNeighbors

REPEATS = 3


def main() -> None:
    directory = Path(sys.argv[1])
    k = int(sys.argv[2])
    with np.load(directory / "input.npz") as arrays:
        X = arrays["X"]
        queries = arrays["queries"]
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        search = NearestNeighbors(n_neighbors=k, algorithm="brute").fit(X)
        rows = search.kneighbors(queries, return_distance=False)
        times.append(time.perf_counter() - start)
    np.savez(directory / "output.npz", seconds=min(times), rows=rows)


if __name__ == "__main__":
    main()
