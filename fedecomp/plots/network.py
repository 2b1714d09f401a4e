"""A drawing of a model's graph, with its plates and the blocks of Q."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from graphlib import TopologicalSorter
from typing import TYPE_CHECKING, Any

import numpy as np

from fedecomp.api import Model
from fedecomp.graph.references import current, is_lagged
from fedecomp.plan.explain import Node
from fedecomp.plots.canvas import figure_of, single

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

STEP = np.array([1.25, 1.2])  # Inches between nodes.
RADIUS = 0.33
CLEAR = 1.2  # An arc that is this many node sizes from every other node is clear of them.
MARGIN = 0.24  # Between a plate and the one around it.


def graph(model: Model, X: Any, *, ax: Axes | None = None) -> Figure:
    """The graph of `model` on data like `X`.

    Parameters are boxes, variables are ellipses, data is grey, and a dashed arrow comes from the step before. The
    latents that share a colour share a block of Q.
    """
    explanation = model.explain(X)
    variables = {variable.name: variable for variable in explanation.variables}
    positions = _positions(variables)
    frames = _frames(variables, positions)
    corners = np.array([*positions.values(), *(corner for frame in frames.values() for corner in frame)])
    low, high = corners.min(axis=0) - 0.7, corners.max(axis=0) + 0.6
    axes = single(ax, (high[0] - low[0] + 2, high[1] - low[1] + 0.3))
    axes.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), aspect="equal", title=model.name)
    axes.set_axis_off()

    colours: dict[str, str] = {}
    for index, block in enumerate(explanation.blocks):
        colours |= dict.fromkeys(block, f"C{index}")
        axes.plot([], [], "o", color=f"C{index}", alpha=0.5, label=_wrapped(block))
    if explanation.blocks:
        axes.legend(title="blocks of Q", loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
    for plates, (corner, opposite) in frames.items():
        _draw_plate(axes, plates[-1], corner, opposite)
    patches = {name: _draw_node(axes, variables[name], at, colours.get(name)) for name, at in positions.items()}
    for name, variable in variables.items():
        for parent in variable.parents:
            _draw_edge(axes, parent, name, positions, patches)
    return figure_of(axes)


def _wrapped(names: Sequence[str]) -> str:
    return ",\n".join(", ".join(names[start : start + 3]) for start in range(0, len(names), 3))


def _depths(variables: Mapping[str, Node]) -> dict[str, int]:
    """Each variable's row: below its parents, or for one without parents, just above its highest child."""
    parents = {name: [p for p in variable.parents if not is_lagged(p)] for name, variable in variables.items()}
    depths: dict[str, int] = {}
    for name in TopologicalSorter(parents).static_order():
        depths[name] = max((depths[parent] + 1 for parent in parents[name]), default=0)
    for root in [name for name in variables if not parents[name]]:
        depths[root] = min((depths[child] - 1 for child in variables if root in parents[child]), default=0)
    return depths


def _positions(variables: Mapping[str, Node]) -> dict[str, np.ndarray]:
    """Each set of plates gets a band of columns, nested ones side by side, so a frame holds only its own variables."""
    depths = _depths(variables)
    cells: dict[tuple[str, ...], dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, variable in variables.items():
        cells[tuple(variable.plates)][depths[name]].append(name)
    neighbours: dict[str, set[str]] = defaultdict(set)
    for name, variable in variables.items():
        for parent in map(current, variable.parents):
            neighbours[name].add(parent)
            neighbours[parent].add(name)

    x = dict.fromkeys(variables, 0.0)
    top = min((depths[name] for name in variables if variables[name].plates), default=0)

    def pull(name: str) -> float:
        """The mean position of a variable's neighbours, or its own if it has none."""
        others = neighbours[name] - {name}
        return float(np.mean([x[other] for other in others])) if others else x[name]

    for _ in range(8):  # Order each row by where its neighbours stand, which undoes most crossings.
        left = 0.0
        for plates, rows in sorted(cells.items()):
            width = max((len(names) for depth, names in rows.items() if depth >= top), default=0)
            left += MARGIN * len(plates)
            for depth, names in sorted(rows.items()):
                names.sort(key=pull)
                # A row above all plates is free to stand over its children.
                middle = np.mean(list(map(pull, names))) if depth < top else left + STEP[0] * (width - 1) / 2
                x |= {name: middle + STEP[0] * (index - (len(names) - 1) / 2) for index, name in enumerate(names)}
            left += STEP[0] * width + MARGIN * len(plates)
    return {name: np.array([x[name], -STEP[1] * depths[name]]) for name in variables}


def _frames(
    variables: Mapping[str, Node], positions: Mapping[str, np.ndarray]
) -> dict[tuple[str, ...], tuple[np.ndarray, np.ndarray]]:
    """The lower left and upper right corners of each plate, keyed by it and the plates around it."""
    nests = {name: tuple(variable.plates) for name, variable in variables.items()}
    frames = {}
    for plates in sorted({nest[: end + 1] for nest in nests.values() for end in range(len(nest))}):
        inside = [name for name, nest in nests.items() if nest[: len(plates)] == plates]
        pads = np.array([[RADIUS + MARGIN * (len(nests[name]) - len(plates) + 1)] for name in inside])
        points = np.array([positions[name] for name in inside])
        lower_left = (points - pads).min(axis=0) - np.array([0, 0.1])
        upper_right = (points + pads).max(axis=0) + np.array([0.2, 0])
        frames[plates] = lower_left, upper_right
    return frames


def _draw_plate(axes: Axes, name: str, corner: np.ndarray, opposite: np.ndarray) -> None:
    from matplotlib.patches import Rectangle

    width, height = opposite - corner
    axes.add_patch(Rectangle(tuple(corner), width, height, fill=False, edgecolor="0.45"))
    axes.text(opposite[0] - 0.05, corner[1] + 0.04, name, ha="right", va="bottom", fontsize="small", color="0.3")


def _draw_node(axes: Axes, variable: Node, at: np.ndarray, colour: str | None) -> Patch:
    from matplotlib.colors import to_rgb
    from matplotlib.patches import Ellipse, Rectangle

    data = variable.role in ("observed", "given")
    tint = tuple(0.55 + 0.45 * channel for channel in to_rgb(colour or "white"))
    style: dict[str, Any] = {"facecolor": "0.8" if data else tint, "edgecolor": "black", "zorder": 3}
    if data and colour:
        style |= {"edgecolor": colour, "linewidth": 2}
    if variable.role in ("param", "given"):
        node = axes.add_patch(Rectangle((at[0] - 0.48, at[1] - 0.17), 0.96, 0.34, **style))
        axes.text(at[0], at[1], variable.name, ha="center", va="center", fontsize=_fitting(variable.name, 9), zorder=4)
        return node
    node = axes.add_patch(Ellipse(tuple(at), 3 * RADIUS, 2 * RADIUS, **style))
    axes.text(
        at[0], at[1] + 0.07, variable.name, ha="center", va="center", fontsize=_fitting(variable.name, 11), zorder=4
    )
    law = str(variable.distribution)
    axes.text(at[0], at[1] - 0.13, law, ha="center", va="center", fontsize=_fitting(law, 6.5), color="0.25", zorder=4)
    return node


def _fitting(text: str, largest: float) -> float:
    """A font size at which `text` fits in a node."""
    return min(largest, 92 / max(len(text), 1))


def _draw_edge(
    axes: Axes, parent: str, child: str, positions: Mapping[str, np.ndarray], patches: Mapping[str, Patch]
) -> None:
    from matplotlib.patches import FancyArrowPatch

    source = current(parent)
    start, end = positions[source], positions[child]
    style: dict[str, Any] = {"arrowstyle": "-|>", "mutation_scale": 11, "color": "0.2", "linewidth": 0.9, "zorder": 2}
    style |= {"linestyle": "--" if is_lagged(parent) else "-", "clip_on": False}
    if source == child:
        start, end, bend = start + np.array([0.42, -0.16]), start + np.array([0.42, 0.16]), 1.7
    else:
        others = [at for name, at in positions.items() if name not in (source, child)]
        bends = (0.25, -0.25, 0.45, -0.45) if is_lagged(parent) else (0, 0.15, -0.15, 0.3, -0.3, 0.5, -0.5)
        bend = max(bends, key=lambda bend: _clearance(start, end, bend, others))
        style |= {"patchA": patches[source], "patchB": patches[child]}
    axes.add_patch(FancyArrowPatch(tuple(start), tuple(end), connectionstyle=f"arc3,rad={bend}", **style))


def _clearance(start: np.ndarray, end: np.ndarray, bend: float, others: list[np.ndarray]) -> float:
    """How far matplotlib's arc of this bend stays from the other nodes, in units of their size, up to `CLEAR`."""
    t = np.linspace(0, 1, 25)[:, None]
    control = (start + end) / 2 + bend * (end - start)[::-1] * [1, -1]
    curve = (1 - t) ** 2 * start + 2 * t * (1 - t) * control + t**2 * end
    distances = [np.linalg.norm((curve - at) / [0.5, RADIUS], axis=1).min() for at in others]
    return float(min([CLEAR, *distances]))
