"""The tables that the terminal and the page share, as plain text."""

from collections.abc import Sequence
from dataclasses import dataclass

from kinelex.actions import ActionSpace, Dimension
from kinelex.analysis.comparison import Comparison
from kinelex.analysis.guess import Guess
from kinelex.analysis.health import Inspection, Summary
from kinelex.analysis.representations import Representation
from kinelex.analysis.scores import Evaluation
from kinelex.guard.envelope import RANGE_MARGIN, SPEED_MARGIN, Envelope


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    caption: str = ""


def number(value: float) -> str:
    return "0" if abs(value) < 1e-12 else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def percent(share: float | None) -> str:
    return "-" if share is None else "0%" if share < 5e-5 else f"{share:.2%}" if share < 0.1 else f"{share:.0%}"


def shape(dataset: Summary) -> str:
    rate = "an unknown rate" if dataset.fps is None else f"{dataset.fps:g} Hz"
    return (
        f"{dataset.episodes:,} episode{'s' * (dataset.episodes > 1)} of {dataset.shortest_episode:,} to "
        f"{dataset.longest_episode:,} steps, "
        f"{dataset.frames:,} frames, {dataset.dims} dimensions at {rate}; {dataset.state_dims} state columns; "
        f"cameras: {', '.join(dataset.cameras) or 'none'}"
    )


def overview(result: Comparison) -> Table:
    def cells(row: Representation) -> list[str]:
        harm = row.wrong_token
        lengths = [f"{row.tokens_mean:.1f}", f"{row.tokens_p99:.0f}", str(row.tokens_max)] if harm else ["-"] * 3
        damage = [percent(harm.relative_rmse), percent(harm.undecodable_share)] if harm else ["-"] * 2
        steps = [f"{row.sequential_steps:.0f}", number(row.ms_per_step)]
        return [
            row.name,
            *lengths,
            *steps,
            percent(row.relative_rmse),
            percent(row.clipped_share),
            percent(row.flat_share),
            *damage,
        ]

    columns = [
        "",
        "tokens",
        "p99",
        "max",
        "model steps",
        "ms a step",
        "RMS error",
        "clipped",
        "flat",
        "wrong token",
        "breaks",
    ]
    rows = [cells(row) for row in result.representations]
    if any(row.over_budget_share for row in result.representations):
        columns.append("over budget")
        rows = [
            [*cells, percent(row.over_budget_share)] for cells, row in zip(rows, result.representations, strict=True)
        ]
    if any(row.keeps_up is not None for row in result.representations):
        columns.append("keeps up")
        rows = [
            [*cells, "yes" if row.keeps_up else "no"] for cells, row in zip(rows, result.representations, strict=True)
        ]
    caption = (
        "Errors are shares of each dimension's half range; "
        f"holding still errs by {percent(result.baseline.hold_still_relative_rmse)}. "
        "ms a step: the time each model step may take to be ready within half a chunk. flat: "
        "moving chunks that decode to no "
        "motion. wrong token: the change from replacing one token; breaks: how often it then fails to decode."
    )
    return Table(f"A chunk of {result.horizon} steps, on held-out episodes", columns, rows, caption)


def rms_errors(result: Comparison) -> Table:
    columns = {"motion": result.baseline.motion_rms, "hold still": result.baseline.hold_still_rmse}
    columns |= {row.name: row.rmse for row in result.representations if row.wrong_token}
    caption = "motion: the RMS movement within a chunk. Continuous output adds only float32 rounding."
    return _by_dimension("RMS error, in robot units", result.dimensions, columns, caption)


def largest_errors(result: Comparison) -> Table:
    columns = {"hold still": result.baseline.hold_still_max_error}
    columns |= {row.name: row.max_error for row in result.representations if row.wrong_token}
    return _by_dimension("Largest error, in robot units", result.dimensions, columns)


def _by_dimension(
    title: str, dimensions: Sequence[Dimension], columns: dict[str, list[float]], caption: str = ""
) -> Table:
    rows = [
        [d.name, d.unit or "?", *(number(values[i]) for values in columns.values())] for i, d in enumerate(dimensions)
    ]
    return Table(title, ["", "unit", *columns], rows, caption)


def clipping(result: Comparison) -> Table:
    rows = [row for row in result.representations if any(row.clipped_by_dimension)]
    shares = [[row.clipped_by_dimension[i] for row in rows] for i in range(len(result.dimensions))]
    lines = [[d.name, *map(percent, own)] for d, own in zip(result.dimensions, shares, strict=True) if any(own)]
    caption = "The share of held-out values outside a tokenizer's range. What is not listed clips none."
    return Table("Clipped values", ["", *(row.name for row in rows)], lines, caption)


def forks(result: Comparison) -> Table:
    rows = [[inputs, percent(share)] for inputs, share in result.ambiguity.by_inputs.items()]
    judged = result.ambiguity.judged_share
    caption = f"Shares of the held-out moments with near neighbours, which {judged:.0%} have. Chance can give about 1%."
    return Table("How much each input resolves", ["a policy that reads", "meets a fork at"], rows, caption)


def what_ifs(result: Comparison) -> Table:
    points = [point for point in result.tradeoffs if point.study in ("rate", "relative")]
    names = list(dict.fromkeys(point.name for point in points))
    rows: dict[str, dict[str, str]] = {}
    for point in points:
        change = "as recorded" if point.fps == result.dataset.fps else f"at {point.fps:.3g} Hz"
        cells = rows.setdefault("relative to the state" if point.study == "relative" else change, {})
        cells[point.name] = f"{point.tokens_mean:.1f} tokens, {percent(point.relative_rmse)} error"
    caption = "Errors are against the recorded motion, so they include what a lower rate loses."
    if any(d.mode is None and d.gripper is None for d in result.dimensions):
        caption += " These rows rest on the guessed meanings."
    lines = [[change, *(cells.get(name, "-") for name in names)] for change, cells in rows.items()]
    return Table("What a lower rate or relative actions would buy", ["", *names], lines, caption)


def closed_loop(result: Evaluation) -> list[str]:
    (low, high), (least, most) = result.success_interval, result.score_interval
    return [f"{result.success_rate:.0%} ({100 * low:.0f}-{high:.0%})", f"{result.score:.3f} ({least:.3f}-{most:.3f})"]


def outcomes(result: Evaluation) -> str:
    return ", ".join(f"{name} {count}" for name, count in result.outcomes.items()) or "-"


def heads(result: Comparison) -> Table:
    def ratio(value: float, interval: tuple[float, float] | None) -> str:
        return f"{value:.2f}" if interval is None else f"{value:.2f} ({interval[0]:.2f}-{interval[1]:.2f})"

    rows = [
        [
            head.name,
            "numbers" if head.representation == "continuous" else f"{head.representation} ids",
            head.standing,
            *(closed_loop(head.closed_loop) if head.closed_loop else []),
            ratio(head.error_ratio, head.error_interval),
            ratio(head.energy_ratio, head.energy_interval),
            number(head.sequential_steps),
            number(head.latency_ms),
            f"{head.training_steps:,}",
        ]
        for head in result.heads
    ]
    loop = result.heads[0].closed_loop if result.heads else None
    columns = ["", "gives", "verdict", *(["success", "score"] if loop else []), "error ratio", "energy ratio"]
    caption = (
        f"Ranked by the {result.ranked_by} ratio on held-out episodes: holding still has 1, and lower is better. "
        "Intervals are 95%, over episodes, from one training seed. Every head trained for the same time. "
        "averages: a head that samples is safer here. unproven: it does not clearly beat holding still and the mean."
    )
    if loop:
        caption += f" Success and score are from {loop.episodes} episodes of {loop.task} in closed loop."
    return Table("The trial", [*columns, "model steps", "latency, ms", "training steps"], rows, caption)


def meanings(dimensions: Sequence[Dimension], guesses: Sequence[Guess]) -> list[str]:
    def describe(d: Dimension, guess: Guess) -> str:
        declared = [
            d.mode,
            d.unit,
            d.period and f"period {d.period:g}",
            d.gripper
            and f"{d.gripper} gripper" + ("" if d.open is None else f" (open {d.open:g}, closed {d.closed:g})"),
            d.rotation and f"rotation {d.rotation} ({d.convention})",
        ]
        guessed = ", ".join(filter(None, [guess.mode, "gripper" * guess.gripper]))
        return ", ".join(map(str, filter(None, [*declared, guessed and f"guess: {guessed}"]))) or "unknown"

    return [describe(*pair) for pair in zip(dimensions, guesses, strict=True)]


def limits(space: ActionSpace, envelopes: Sequence[Envelope], fps: float) -> Table:
    def cell(declared: float | None, demonstrated: float | None) -> str:
        if declared is not None:
            return f"{number(declared)} (declared)"
        return "-" if demonstrated is None else number(demonstrated)

    rows = [
        [d.name, cell(d.low, e.low), cell(d.high, e.high), cell(d.max_speed, e.step and e.step * fps)]
        for d, e in zip(space.dimensions, envelopes, strict=True)
    ]
    caption = (
        f"Unless declared: the demonstrated range with {RANGE_MARGIN:.0%} on each side, and the demonstrated speed "
        f"with {SPEED_MARGIN:.0%} more."
    )
    return Table("Limits on every command", ["", "low", "high", "speed, a second"], rows, caption)


def columns(inspection: Inspection) -> Table:
    names: dict[str, list[str]] = {}
    for name, use in inspection.columns.items():
        names.setdefault(use, []).append(name)
    uses = sorted(names, key=lambda use: (use.startswith("not used"), use))
    return Table("Columns", ["", "columns"], [[use, ", ".join(names[use])] for use in uses])


def dimensions(inspection: Inspection) -> Table:
    s, texts = inspection.statistics, meanings(inspection.dimensions, inspection.guesses)
    rows = [
        [d.name, texts[i], *(number(values[i]) for values in (s.min, s.q01, s.q99, s.max, s.std))]
        for i, d in enumerate(inspection.dimensions)
    ]
    return Table("Dimensions", ["", "meaning", "min", "q01", "q99", "max", "std"], rows)
