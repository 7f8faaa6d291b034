import shlex

import pytest
from sklearn.feature_selection import SelectKBest

from knnkit import Bootstrapper, ForwardSelector, HashReducer, MetricLearner, OutlierPruner, Recipe
from knnkit.cli.arguments import parse_arguments
from knnkit.flags import RECIPE_PARAMS, command_for, format_flags, make_recipe
from knnkit.kernels.metrics import METRICS
from knnkit.preprocessing import SCALING_METHODS
from knnkit.scoring import SCORINGS
from knnkit.voting import WEIGHTINGS


def test_flags_cover_every_recipe_parameter():
    assert set(RECIPE_PARAMS) == Recipe().get_params().keys()


def test_format_flags_is_empty_for_defaults():
    assert format_flags(Recipe()) == []


@pytest.mark.parametrize("names", [METRICS, SCALING_METHODS, SCORINGS, WEIGHTINGS])
def test_help_lists_every_choice(names, capsys):
    with pytest.raises(SystemExit):
        parse_arguments(["--help"])

    assert set(names) <= set(capsys.readouterr().out.replace(",", " ").split())


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe(normalize="l2", select="auto", reduce=64, prune=True, bootstrap=4, n_neighbors=1),
        Recipe(metric="cosine", weights="similarity", algorithm="lsh", target_recall=0.8, n_jobs=2),
        Recipe(class_weight={"it's": 2.5, -1: 3}, random_state=None),
        Recipe(learn_metric="full", weights="softmax", temperature=0.5, p=float("inf")),
        Recipe(learn_metric=MetricLearner("diagonal", random_state=3)),
        Recipe(select=ForwardSelector(3, objective="margin", floating=True, fixed=["home town", 2])),
        Recipe(prune=OutlierPruner(), bootstrap=Bootstrapper(weights="random"), metric="cosine"),
        Recipe(
            prune=OutlierPruner(metric="auto"), reduce=HashReducer(8, output="projections"), random_state=4
        ),
    ],
    ids=str,
)
def test_command_for_round_trips_through_the_parser(recipe):
    argv = shlex.split(command_for(recipe))[1:]

    assert repr(make_recipe(parse_arguments(argv))) == repr(recipe)


def test_step_settings_inherit_metric_and_seed():
    arguments = parse_arguments(["a", "--bootstrap", "3,weights=random", "--random-state", "7"])

    expected = Bootstrapper(3, weights="random", metric="auto", random_state=7)
    assert make_recipe(arguments).bootstrap.get_params() == expected.get_params()


@pytest.mark.parametrize(
    ("select", "name"), [(ForwardSelector(objective=len), "objective"), (SelectKBest(), "select")]
)
def test_format_flags_rejects_python_only_parameter(select, name):
    with pytest.raises(ValueError, match=f"{name}="):
        format_flags(Recipe(select=select))
