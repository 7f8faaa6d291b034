"""Interactive panels for notebooks: the workbench, and `explorer.Explorer`.

`source` converts the input, and `evaluator` scores recipes on it. `controls` turns widgets into a `Recipe`,
and `panel` connects them to the views. A view has a `title`, a `widget` and `show(result)`.
"""

from knnkit.widgets.figures import FigureView
from knnkit.widgets.panel import Workbench, workbench
from knnkit.widgets.source import get_data

__all__ = ["FigureView", "Workbench", "get_data", "workbench"]
