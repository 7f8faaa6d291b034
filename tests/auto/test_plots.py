import pytest
from matplotlib.figure import Figure

from knnkit import AutoKNN
from knnkit.datasets import load_sample
from knnkit.plots import plot_evidence, plot_evidence_map

# Drawing fails if this name is parsed as mathtext.
INVALID_MATHTEXT = r"$\undefined$"


@pytest.fixture(scope="module")
def models():
    return {
        "wine": AutoKNN().fit(*load_sample("wine")),
        INVALID_MATHTEXT: AutoKNN(scoring="balanced_accuracy").fit([[0], [1]], [0, 1]),
    }


@pytest.mark.parametrize("name", ["wine", INVALID_MATHTEXT])
def test_plot_evidence_draws_a_point_at_each_gain(models, name):
    evidence = models[name].evidence_

    ax = plot_evidence(models[name], ax=Figure().subplots())

    points = {y: x for line in ax.get_legend_handles_labels()[0] for x, y in line.get_xydata()}
    assert points == (100 * evidence.reset_index().gain.dropna()).to_dict()
    assert [label.get_text().split(" (")[0] for label in ax.get_yticklabels()] == evidence.index.tolist()


def test_plot_evidence_map_colors_only_significant_gains(models):
    ax = plot_evidence_map(models, ax=Figure().subplots())
    ax.figure.draw_without_rendering()

    wine_gains, two_row_gains = ax.collections[0].get_array().reshape(2, -1)
    assert wine_gains[0] == 100 * models["wine"].evidence_.gain["normalization"]
    assert not two_row_gains.any()
    assert ["not", "tried"] in [text.get_text().split() for text in ax.texts]
