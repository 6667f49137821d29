"""`top` in colour, with a character for each rank."""

from rich.console import Group
from rich.text import Text

from viceroy.top._report import STATES, Top

_LOAD = "▁▂▃▄▅▆▇█"
_COLOURS = {
    "running": "green",
    "waiting": "blue",
    "idle": "bright_black",
    "starting": "bright_black",
}
_MARKS = {"dead": "X", "no answer": "?", "stopped": "S", "paused": "P"}


def _style(state: str) -> str:
    return _COLOURS.get(state, "bold yellow" if state == "paused" else "bold red")


def draw(report: Top) -> Group:
    parts = []
    for table in report._tables():
        grid = Text(overflow="fold")
        for rank in table.ranks:
            load = _LOAD[min(int((rank.cpu or 0) / 100 * len(_LOAD)), len(_LOAD) - 1)]
            grid.append(_MARKS.get(rank.state, load), _style(rank.state))
        title, _, body = str(table).partition("\n")
        rows = Text(body + "\n", no_wrap=True, overflow="ellipsis")
        for state in STATES:
            rows.highlight_regex(f"(?<=  ){state}(?=  |\n)", _style(state))
        parts += [Text(title, "bold"), grid, rows]
    return Group(*parts, Text(report._footer(), "dim"))
