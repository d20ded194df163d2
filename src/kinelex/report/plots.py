"""The report's plots, as inline SVG."""

import io
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import cycle

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from kinelex.analysis.ambiguity import Moment
from kinelex.analysis.comparison import Comparison
from kinelex.base.errors import printable
from kinelex.tokenizers import TOKENIZERS

INK, RED, BLUE, GREEN = "#1d2433", "#c62f3e", "#2468c7", "#0c8a63"
PALETTE = ["#d98200", "#a8743c", "#c25c9c", BLUE, "#7d56c2", GREEN, "#3aa0b5", "#7a8a1e"]
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "kinelex",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "legend.frameon": False,
}


def plots(result: Comparison) -> dict[str, str]:
    """The plots that the result has data for, by name."""
    drawn = {"staircase": svg(2, lambda axes: _staircase(axes, result))}
    if result.heads:
        drawn["trial"] = svg(1, lambda axes: _trial(axes[0], result))
    if result.tradeoffs:
        drawn["curves"] = svg(3, lambda axes: _curves(axes, result))
    if moments := result.ambiguity.moments:
        drawn["moments"] = svg(len(moments), lambda axes: _moments(axes, moments))
    return drawn


def svg(panels: int, draw: Callable[[Sequence[Axes]], None], height: float = 3.1) -> str:
    """A row of panels, as `draw` fills them. `height` is in inches, of a width of 10."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
        figure = Figure((10, height))
        figure.subplots_adjust(0.07, 0.47 / height, 0.99, 1 - 0.28 / height, wspace=0.25)
        draw(list(figure.subplots(1, panels, squeeze=False)[0]))
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return text.getvalue()[text.getvalue().index("<svg") :]


def _colour(tokenizer: str) -> str:
    return PALETTE[list(TOKENIZERS).index(tokenizer) % len(PALETTE)]


def _trial(panel: Axes, result: Comparison) -> None:
    by_energy = result.ranked_by == "energy"
    panel.axhline(1, color=INK, lw=1, ls=":", label="holding still")
    crowd = Counter[float]()
    for head, colour in zip(result.heads, cycle(matplotlib.color_sequences["tab10"])):
        value = head.energy_ratio if by_energy else head.error_ratio
        low, high = (head.energy_interval if by_energy else head.error_interval) or (value, value)
        steps = head.sequential_steps * 1.07 ** crowd[round(head.sequential_steps)]  # side by side where they coincide
        crowd[round(head.sequential_steps)] += 1
        marker = "o" if head.representation == "continuous" else "s"
        label = f"{printable(head.name)}: {head.standing}"
        size = 10 if head.standing == "advised" else 5
        panel.errorbar(steps, value, [[value - low], [high - value]], color=colour, marker=marker, ms=size, label=label)
    title = "circles give numbers, squares write tokens; lower and further left is better"
    panel.set(xscale="log", xlabel="sequential model steps", ylabel=f"held-out {result.ranked_by} ratio", title=title)
    panel.set_ylim(0, min(panel.get_ylim()[1], 1.3 * max(1, *(h.error_ratio for h in result.heads))))
    _plain_numbers(panel.xaxis)
    panel.minorticks_off()
    panel.grid(alpha=0.2)
    panel.figure.subplots_adjust(right=0.8)
    panel.legend(loc="upper left", bbox_to_anchor=(1.01, 1))


def _plain_numbers(axis: Axis) -> None:
    """Ticks at 1, 3, 10 and so on."""
    axis.set_major_locator(LogLocator(subs=(1, 3)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def _staircase(axes: Sequence[Axes], result: Comparison) -> None:
    stairs, (path, error) = result.staircase, axes
    times = np.arange(len(stairs.recorded)) / (result.dataset.fps or 1)
    path.plot(times, stairs.recorded, ".-", color=INK, lw=1, ms=3, label="recorded", zorder=3)
    error.axhline(0, color=INK, lw=1)
    for name in stairs.drawn:
        decoded = np.array(stairs.decoded[name])
        for panel, values in (path, decoded), (error, decoded - stairs.recorded):
            panel.step(times, values, where="mid", color=_colour(name), lw=1.1, label=printable(name))
    unit = printable(stairs.unit or "robot units")
    path.set(title=f"{printable(stairs.dimension)}, in a typical held-out chunk", xlabel="seconds", ylabel=unit)
    error.set(title="decoded minus recorded", xlabel="seconds")
    path.legend()


def _curves(axes: Sequence[Axes], result: Comparison) -> None:
    studies = [("error", "RMS error, % of a half range"), ("horizon", "horizon, steps"), ("rate", "rate, Hz")]
    for panel, (study, label) in zip(axes, studies, strict=True):
        lines: dict[str, list[tuple[float, float]]] = {}
        for p in result.tradeoffs:
            if p.study == study:
                x = {"error": max(100 * p.relative_rmse, 1e-3), "horizon": p.horizon, "rate": p.fps}[study]
                lines.setdefault(p.name, []).append((x, p.tokens_mean))
        for name, points in lines.items():
            x_values, tokens = zip(*sorted(points), strict=True)
            panel.plot(x_values, tokens, "o-", ms=3.5, lw=1.3, color=_colour(name), label=printable(name))
        panel.set(xscale="log", yscale="log", xlabel=label, title=f"tokens a chunk against {study}")
        _plain_numbers(panel.xaxis)
        _plain_numbers(panel.yaxis)
        panel.minorticks_off()
        panel.grid(alpha=0.2)
        if lines:
            panel.legend()


def _moments(axes: Sequence[Axes], moments: Sequence[Moment]) -> None:
    for panel, moment in zip(axes, moments, strict=True):
        marker = "." if len(moment.average) < 3 else ""
        for line, mode in zip(moment.chunks, moment.modes, strict=True):
            panel.plot(line, color=BLUE if mode else GREEN, alpha=0.45, lw=1, marker=marker)
        panel.plot(moment.average, "--", color=RED, lw=2.2, marker=marker, label="regression's average")
        panel.set(
            title=f"episode {moment.episode}, frame {moment.frame}: {printable(moment.dimension)}", xlabel="steps ahead"
        )
    axes[0].legend(loc="upper left")
