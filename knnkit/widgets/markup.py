"""HTML for the panels. A plain string is always escaped, and a `Markup` string never is."""

import html
from collections.abc import Iterable
from importlib import resources


class Markup(str):
    """A string that is already HTML."""


STYLE_SHEET = Markup(f"<style>{resources.read_text('knnkit.widgets', 'panel.css', encoding='utf-8')}</style>")


def make_element(name: str, *children: object, css_class: str = "", **attributes: object) -> Markup:
    """Return an HTML element. `css_class` is given without the prefix "knn-".

    >>> make_element("p", "1 < 2, ", make_element("b", "yes"), css_class="note")
    '<p class="knn-note">1 &lt; 2, <b>yes</b></p>'
    """
    if css_class:
        attributes["class"] = f"knn-{css_class}"
    start_tag = name + "".join(f' {key}="{html.escape(str(value))}"' for key, value in attributes.items())
    if name == "img":
        return Markup(f"<{start_tag}>")
    return Markup(f"<{start_tag}>{''.join(map(_escape_text, children))}</{name}>")


def make_note(*children: object) -> Markup:
    """Return a paragraph of secondary text."""
    return make_element("p", *children, css_class="note")


def make_error(message: str) -> Markup:
    """Return the box that replaces a result."""
    return make_element("p", make_element("b", "No result. "), message, css_class="error")


def make_table(headings: Iterable[object], rows: Iterable[Iterable[object]]) -> Markup:
    """Return a table that scrolls if it is too large."""
    header = _make_row("th", headings)
    body = (_make_row("td", row) for row in rows)
    table = make_element("table", make_element("thead", header), make_element("tbody", *body))
    return make_element("div", table, css_class="table")


def make_bar(fraction: float, color: str) -> Markup:
    """Return a fraction between 0 and 1 as a bar and a percentage."""
    bar = make_element("span", css_class="bar", style=f"width: {60 * fraction:.0f}px; background: {color}")
    return make_element("span", bar, f" {fraction:.0%}")


def _make_row(cell_name: str, cells: Iterable[object]) -> Markup:
    # A `make_element` call per cell would be the slowest part of the Inspector.
    content = "".join(f"<{cell_name}>{_escape_text(cell)}</{cell_name}>" for cell in cells)
    return Markup(f"<tr>{content}</tr>")


def _escape_text(value: object) -> str:
    if isinstance(value, Markup):
        return value
    # The span keeps MathJax from typesetting the text between two dollar signs.
    return html.escape(str(value), quote=False).replace("$", "<span>$</span>")
