import pytest
from ipywidgets import IntSlider, SelectionSlider, ToggleButtons

from knnkit.widgets.explorer import Explorer


def draw_inverse(ax, k):
    ax.bar(["inverse"], [1 / k])
    ax.set_ylim(-1, 1)
    return {"inverse": 1 / k}


def get_message(panel):
    return panel.children[-2].value


def get_png(panel):
    return bytes(panel.children[-1].value)


def test_explorer_redraws_on_change():
    panel = Explorer(draw_inverse, k=IntSlider(1, min=1, max=4))
    initial_png = get_png(panel)

    panel.controls["k"].value = 4

    assert panel.result == {"inverse": 0.25}
    assert initial_png.startswith(b"\x89PNG")
    assert get_png(panel) != initial_png


def test_explorer_shows_error_and_recovers():
    panel = Explorer(draw_inverse, k=IntSlider(1, min=0, max=4))

    panel.controls["k"].value = 0
    assert "division by zero" in get_message(panel)
    assert panel.result is None

    panel.controls["k"].value = 2
    assert not get_message(panel)
    assert panel.result == {"inverse": 0.5}


def test_explorer_escapes_error_message():
    def raise_error(ax):
        raise ValueError("no column <i>age</i>")

    assert "&lt;i&gt;age" in get_message(Explorer(raise_error))


def test_explorer_propagates_interrupt_of_first_draw():
    def interrupt(ax):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Explorer(interrupt)


@pytest.fixture
def panel():
    panel = Explorer(
        lambda ax, size, kind: {"values": f"{size}{kind}"},
        size=SelectionSlider(options=[1, 2, 3, 4], value=2),
        kind=ToggleButtons(options=["a", "b", "c"]),
    )
    panel.controls["kind"].value = "b"
    return panel


def test_drive_visits_extremes_from_initial_values(panel):
    assert panel.drive()["values"].tolist() == ["1a", "4a", "2a", "2b", "2c", "2a"]


def test_drive_restores_current_values(panel):
    panel.drive()

    assert panel.values == {"size": 2, "kind": "b"}
    assert panel.result == {"values": "2b"}


def test_drive_raises_error_of_draw():
    with pytest.raises(ZeroDivisionError):
        Explorer(draw_inverse, k=IntSlider(1, min=0, max=4)).drive()
