"""The effect of a technique: the best candidate with it against the best without it, on the same rows."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from knnkit.auto.candidates import Candidate, CandidateEvaluator, predict_folds
from knnkit.scoring import classify_gain

HELPED = "helped"
HURT = "hurt"
NO_EVIDENCE = "no evidence"
NOT_TRIED = "not tried"
_VERDICTS = {1: HELPED, 0: NO_EVIDENCE, -1: HURT}


class TechniqueEffect(NamedTuple):
    """A row of `AutoKNN.evidence_`."""

    verdict: str
    used: bool = False
    setting: str = ""
    against: str = ""
    gain: float = np.nan
    gain_low: float = np.nan
    gain_high: float = np.nan
    rows: int = 0
    time_ratio: float = np.nan
    note: str = ""


def estimate_effect(
    evaluator: CandidateEvaluator, candidate: Candidate, baselines: Sequence[Candidate]
) -> TechniqueEffect:
    """Return the gain of `candidate` over one baseline, or one per fold, on the folds that both cover."""
    fold_count = min(candidate.fold_count, baselines[0].fold_count)
    scorer = evaluator.make_scorer(fold_count)
    fold_baselines = list(itertools.islice(itertools.cycle(baselines), fold_count))
    gain = scorer.compute_gain(
        predict_folds([candidate] * fold_count, scorer), predict_folds(fold_baselines, scorer)
    )
    return TechniqueEffect(
        _VERDICTS[classify_gain(gain)],
        gain=gain.value,
        gain_low=gain.low,
        gain_high=gain.high,
        rows=len(scorer.y_true),
        time_ratio=_get_seconds_per_fold(candidate) / _get_seconds_per_fold(baselines[0]),
    )


def _get_seconds_per_fold(candidate: Candidate) -> float:
    neighbors = candidate.neighbors
    return max(neighbors.fit_seconds + neighbors.search_seconds, 1e-9) / candidate.fold_count
