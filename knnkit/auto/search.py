"""The stages of the search: what each one tries, and when it changes the chosen recipe."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse

from knnkit.auto.candidates import KS, LARGE_KS, Candidate, CandidateEvaluator, Search, select_best
from knnkit.auto.evidence import HELPED, NO_EVIDENCE, NOT_TRIED, TechniqueEffect, estimate_effect
from knnkit.preprocessing import TableEncoder, make_scaler
from knnkit.recipe.fitting import FittedStep, fit_step
from knnkit.utils.progress import track_progress
from knnkit.voting import ClassWeight
lazy from knnkit.selection import ForwardSelector

TECHNIQUES = (
    "normalization",
    "metric",
    "weighting",
    "k",
    "class weights",
    "metric learning",
    "selection",
    "pruning",
    "bootstrapping",
)
BASELINE_K = 5
LEARNED_KS = (1, 5, 17, 49, 99, 199)
LEARNED_DEFAULT_K = 49
MAX_MINMAX_COLUMNS = 1000
MAX_SELECTION_ROWS = 1000
SELECTION_SHORTLIST = 30
# Selection is tried if this fraction of the columns holds this fraction of the learned importance.
MAX_IMPORTANT_COLUMN_FRACTION = 0.25
MIN_IMPORTANCE_FRACTION = 0.8
BOOTSTRAP_SIZES = (10, 30)
MIN_BOOTSTRAP_COLUMNS = 100
MAX_BOOTSTRAP_NONZEROS = 1e8  # Averaging sparse rows fills them in. This many nonzeros take about 1 GB.
SCREENING_ROWS = 800  # A slow step first runs on the folds that hold this many test rows.


class StagedSearch:
    """Finds the best candidate, and records the `effects` of the techniques."""

    choice: Candidate

    def __init__(self, evaluator: CandidateEvaluator, training_set: FittedStep) -> None:
        self.evaluator = evaluator
        self.effects: dict[str, TechniqueEffect] = {}
        # These describe the rows without their labels, and only decide what is worth trying.
        encoded = fit_step(training_set, TableEncoder())
        scaler = make_scaler("auto", encoded.step).fit(encoded.rows)
        self._auto_scaling = scaler.method_
        self._auto_metric = str(scaler.metric_)
        self._has_categories = bool(encoded.step.text_columns_)
        self._column_count = encoded.rows.shape[1]
        self._sparse_nonzeros = encoded.rows.nnz if sparse.issparse(encoded.rows) else 0
        self._ks: Sequence[int] = KS
        fold_stops = evaluator.validator.fold_stops
        self._fold_count = len(fold_stops)
        self._screening_folds = int(fold_stops.searchsorted(SCREENING_ROWS)) + 1
        if 2 * self._screening_folds > self._fold_count + 1:
            self._screening_folds = self._fold_count

    def run(self) -> Candidate:
        """Run every stage, and return the chosen candidate."""
        stages = (
            self._try_scalings,
            self._try_metrics,
            self._try_large_ks,
            self._try_bootstrapping,
            self._try_metric_learning,
            self._try_selection,
        )
        with track_progress("Choosing a recipe", len(stages)) as advance:
            for stage in stages:
                stage()
                advance(1)
        self._skip("pruning", "A large k outvotes wrong labels at less cost.")
        self._estimate_choice_effects()
        self.effects = {name: self.effects[name] for name in TECHNIQUES if name in self.effects}
        return self.choice

    def _try_scalings(self) -> None:
        # Where "auto" does not scale, it stands for "none".
        scalings = ["auto", "std" if self._auto_scaling == "none" else "none"]
        if self._auto_scaling in ("tfidf", "l2"):
            scalings.append("std")
        searches = [Search(scaling, self._auto_metric) for scaling in scalings]
        candidates = self.evaluator.evaluate("normalization", searches, self._ks)
        if not candidates:
            raise ValueError(self.evaluator.fit_errors["normalization"])
        self.choice = select_best(candidates)

    def _try_metrics(self) -> None:
        scaling = self.choice.search.normalize
        if self._auto_metric == "cosine":
            searches = [Search(scaling, "euclidean")]
        else:
            searches = [Search(scaling, "manhattan")]
            if not self._has_categories:
                # Angles depend on the origin. Min-max gives measurements one, but fills sparse columns.
                needs_origin = self._auto_scaling == "std" and self._column_count <= MAX_MINMAX_COLUMNS
                searches.append(Search("minmax" if needs_origin else scaling, "cosine"))
        self.choice = select_best([self.choice, *self.evaluator.evaluate("metric", searches, self._ks)])

    def _try_large_ks(self) -> None:
        if self.choice.n_neighbors in KS[-2:] and self.evaluator.max_k >= LARGE_KS[0]:
            self._ks = KS + LARGE_KS
            self.evaluator.evaluate("k", [self.choice.search], self._ks)
            self.choice = select_best(self._list_stepless_candidates())

    def _try_bootstrapping(self) -> None:
        if self._column_count < MIN_BOOTSTRAP_COLUMNS or self._has_categories:
            self._skip(
                "bootstrapping", f"It rarely helps with categories or under {MIN_BOOTSTRAP_COLUMNS} columns."
            )
            return
        sizes = [size for size in BOOTSTRAP_SIZES if size * self._sparse_nonzeros <= MAX_BOOTSTRAP_NONZEROS]
        if not sizes:
            self._skip("bootstrapping", "The averaged rows would take too much memory.")
            return
        searches = [self.choice.search._replace(bootstrap=size) for size in sizes]
        if candidate := self._screen_step("bootstrapping", searches, self.choice):
            effect = estimate_effect(self.evaluator, candidate, [self.choice])
            self.effects["bootstrapping"] = effect._replace(
                setting=f"{candidate.search.bootstrap} rows", against="off"
            )
            if effect.verdict == HELPED:
                self.choice = candidate

    def _try_metric_learning(self) -> None:
        """Keep the learned metric if it scores higher than the search so far would on new rows."""
        search = Search("auto", "euclidean", learn_metric="full")
        pool = self._list_stepless_candidates()
        if self.choice.search.has_step():
            pool += self.evaluator.candidates[self.choice.search]
        # The best of many scores is optimistic, so each fold gets the best candidate of the other folds.
        baselines = self.evaluator.select_per_fold(pool)
        for fold_count in sorted({self._screening_folds, self._fold_count}):
            candidates = self.evaluator.evaluate("metric learning", [search], LEARNED_KS, fold_count)
            if not candidates:
                self._skip("metric learning", self.evaluator.fit_errors["metric learning"])
                return
            candidate = self._select_learned_vote(candidates)
            effect = estimate_effect(self.evaluator, candidate, baselines)
            if effect.verdict != NO_EVIDENCE:
                break
        is_bootstrapped = any(each.search.bootstrap for each in baselines[: candidate.fold_count])
        against = "bootstrapping" if is_bootstrapped else "off"
        self.effects["metric learning"] = effect._replace(setting="full", against=against)
        if effect.gain > 0:
            self.choice = candidate

    def _select_learned_vote(self, candidates: list[Candidate]) -> Candidate:
        """Prefer the vote that the metric was trained for, unless another is significantly better."""
        default_k = max(each.n_neighbors for each in candidates if each.n_neighbors <= LEARNED_DEFAULT_K)
        defaults = [
            each
            for each in candidates
            if each.n_neighbors == default_k and each.vote.weights == "softmax" and each.vote.temperature == 1
        ]
        default = max(defaults, key=lambda each: each.score)
        best = select_best(candidates)
        return best if estimate_effect(self.evaluator, best, [default]).verdict == HELPED else default

    def _try_selection(self) -> None:
        if len(self.evaluator.validator.folds[0].train) > MAX_SELECTION_ROWS:
            self._skip("selection", "With this many rows, a learned metric does the same faster.")
            return
        if self._auto_metric == "cosine":
            self._skip("selection", "It is skipped where the default metric is cosine, as for text.")
            return
        if self.effects["metric learning"].verdict != HELPED:
            self._skip("selection", "It is tried only where metric learning helped.")
            return
        if not self._has_few_important_columns():
            self._skip(
                "selection",
                f"The top {MAX_IMPORTANT_COLUMN_FRACTION:.0%} of the columns hold under "
                f"{MIN_IMPORTANCE_FRACTION:.0%} of the learned importance.",
            )
            return
        selector = ForwardSelector(
            objective="accuracy" if self.evaluator.scoring == "accuracy" else "balanced_accuracy",
            shortlist=SELECTION_SHORTLIST if self._column_count > SELECTION_SHORTLIST else None,
            n_jobs=self.evaluator.n_jobs,
        )
        search = Search("auto", "euclidean", select=selector)
        if candidate := self._screen_step("selection", [search], self.choice):
            effect = estimate_effect(
                self.evaluator, candidate, [select_best(self._list_stepless_candidates())]
            )
            self.effects["selection"] = effect._replace(
                setting=f"by {selector.n_neighbors}-NN", against="off"
            )
            if estimate_effect(self.evaluator, candidate, [self.choice]).verdict == HELPED:
                self.choice = candidate

    def _has_few_important_columns(self) -> bool:
        model = self.evaluator.fit_first_fold(self.choice.search)
        importances = np.sort(model.steps_["learn_metric"].feature_importances_)[::-1]
        top_count = int(MAX_IMPORTANT_COLUMN_FRACTION * len(importances))
        return importances[:top_count].sum() >= MIN_IMPORTANCE_FRACTION

    def _screen_step(self, technique: str, searches: list[Search], baseline: Candidate) -> Candidate | None:
        """Return the best candidate, scored on all folds only if it leads `baseline` on the first ones."""
        candidates = self.evaluator.evaluate(technique, searches, self._ks, self._screening_folds)
        if candidates and self._screening_folds < self._fold_count:
            leader = select_best(candidates)
            if estimate_effect(self.evaluator, leader, [baseline]).gain > 0:
                candidates = self.evaluator.evaluate(technique, [leader.search], self._ks)
        if not candidates:
            self._skip(technique, self.evaluator.fit_errors[technique])
            return None
        return select_best(candidates)

    def _estimate_choice_effects(self) -> None:
        """Record the effects of the settings, and mark which techniques the chosen recipe uses."""
        stepless = self._list_stepless_candidates()
        same_search = self.evaluator.candidates[self.choice.search]
        auto_label = "none" if self._auto_scaling == "none" else f"{self._auto_scaling} (auto)"

        def format_scaling(candidate: Candidate) -> str:
            return auto_label if candidate.search.normalize == "auto" else candidate.search.normalize

        self._estimate_setting_effect("normalization", stepless, format_scaling, "none")
        self._estimate_setting_effect("metric", stepless, lambda each: each.search.metric, "euclidean")
        self._estimate_setting_effect("weighting", same_search, lambda each: each.vote.weights, "uniform")
        self._estimate_setting_effect("k", same_search, lambda each: str(each.n_neighbors), str(BASELINE_K))
        if len(self.evaluator.class_weights) > 1:
            self._estimate_setting_effect(
                "class weights", same_search, lambda each: format_class_weight(each.vote.class_weight), "none"
            )
        if self.choice.search.has_step():
            self.effects[self.choice.stage] = self.effects[self.choice.stage]._replace(used=True)

    def _estimate_setting_effect(
        self,
        technique: str,
        pool: list[Candidate],
        format_value: Callable[[Candidate], str],
        baseline_value: str,
    ) -> None:
        """Compare `baseline_value` with the chosen value or, if they are equal, with the best other one."""
        chosen_value = format_value(self.choice)
        is_used = chosen_value != baseline_value
        baselines = [each for each in pool if format_value(each) == baseline_value]
        alternatives = [each for each in pool if format_value(each) != baseline_value]
        if is_used:
            alternatives = [each for each in alternatives if format_value(each) == chosen_value]
        if not (baselines and alternatives):
            note = self.evaluator.fit_errors.get(technique, "There are too few rows to compare its values.")
            self.effects[technique] = TechniqueEffect(NOT_TRIED, is_used, note=note)
            return
        if any(each is self.choice for each in alternatives):
            alternatives = [self.choice]
        candidate = select_best(alternatives)
        effect = estimate_effect(self.evaluator, candidate, [select_best(baselines)])
        self.effects[technique] = effect._replace(
            used=is_used, setting=format_value(candidate), against=baseline_value
        )

    def _skip(self, technique: str, note: str) -> None:
        self.effects[technique] = TechniqueEffect(NOT_TRIED, note=note)

    def _list_stepless_candidates(self) -> list[Candidate]:
        by_search = self.evaluator.candidates
        return [each for search in by_search if not search.has_step() for each in by_search[search]]


def format_class_weight(class_weight: ClassWeight) -> str:
    """Return a `class_weight` as the text in `results_` and `evidence_`."""
    return "none" if class_weight is None else str(class_weight)
