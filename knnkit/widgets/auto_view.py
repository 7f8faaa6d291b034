"""Runs `AutoKNN` for the workbench, and shows its report."""

import ipywidgets as widgets
from sklearn.base import clone

from knnkit.auto import AutoKNN
from knnkit.widgets.evaluator import EvaluationResult, Evaluator, FoldChoices, Settings
from knnkit.widgets.markup import Markup, make_element


class AutoView:
    """The report of `model`, an `AutoKNN` that is fitted on the training rows only."""

    title = "AutoKNN"

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._fold_choices: FoldChoices | None = None
        self.model: AutoKNN | None = None
        hint = "Press AutoKNN to choose the settings from the training rows. Its report appears here."
        self.widget = widgets.HTML(make_element("p", hint))

    def choose_settings(self, scoring: str) -> Settings:
        """Return the recipe that is best for `scoring` and, under cross-validation, each fold's choice.

        A recipe chosen on all rows has seen the rows that it would be scored on. So the score is that of
        choosing again on each fold's training rows.
        """
        if self.model is None or self.model.scoring != scoring:
            source = self._evaluator.source
            fold_choices = None
            if source.test is None:
                self._evaluator.set_random_state(0)
                models = self._evaluator.validator.fit_folds(AutoKNN(scoring=scoring))
                fold_choices = FoldChoices(scoring, [clone(model.best_recipe_) for model in models])
            train = source.train
            self.model = AutoKNN(scoring=scoring).fit(train.X, train.y, **train.get_fit_params())
            self._fold_choices = fold_choices
            self.widget.value = make_element("div", Markup(self.model.report_html()), css_class="report")
        return Settings(clone(self.model.best_recipe_), scoring, self._fold_choices)

    def show(self, result: EvaluationResult) -> None:
        """Do nothing: the report does not depend on the controls."""
