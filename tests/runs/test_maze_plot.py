"""The figure of an episode in the labyrinth."""

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

from trl_explore.runs.plots import draw_route


@pytest.mark.parametrize("cells", [[0, 1, 3, 2], [0, 0, 0], [0, 1, 0, 2, 3], [0, 1]], ids=str)
def test_both_panels_fill_the_figure_whether_or_not_a_cell_is_visited_twice(cells):
    figure = draw_route([[True] * 4] * 4, cells, [0.1 * step for step in range(1, len(cells))])
    FigureCanvasAgg(figure).draw()
    maze, bars = (axes.get_position() for axes in figure.axes)
    assert maze.width > 0.25 and bars.width > 0.45
