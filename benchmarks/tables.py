"""Write the tables and plots in the docs from the result files.

python benchmarks/tables.py
"""

import re
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import (
    agent_tables,
    atari,
    atari_rooms,
    behaviour,
    craftax_tables,
    hard_tables,
    learning_tables,
    minihack_tasks,
    outside,
    plots,
    real_logs,
    records,
    speed_summaries,
    speed_tables,
    suite,
    task_tables,
)

DOCS = records.ROOT / "docs"
PAGES = {
    DOCS / "results.md": vars(learning_tables)
    | vars(agent_tables)
    | vars(task_tables)
    | vars(hard_tables)
    | vars(real_logs)
    | vars(suite),
    DOCS / "tutorial.md": vars(task_tables),
    DOCS / "benchmarks.md": vars(outside)
    | vars(minihack_tasks)
    | vars(atari)
    | vars(atari_rooms)
    | vars(craftax_tables),
    DOCS / "choosing.md": vars(behaviour),
    DOCS / "speed.md": vars(speed_tables) | vars(speed_summaries),
}


def filled(page: Path) -> str:
    """Return a page's text, with each ``<!-- table: NAME -->`` block made from the results."""

    def table(block: re.Match) -> str:
        return f"{block[1]}{PAGES[page][block[2]]()}\n"

    return re.sub(r"(<!-- table: (\w+) -->\n)(\|.*\n)*", table, page.read_text())


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(filled(path))
    plots.plot_all(DOCS)
    agent_tables.plot_changing(DOCS / "changing.png")
