"""A held-out score in words and tables, for the terminal and the page alike."""

from kinelex.analysis.prediction import Score
from kinelex.base.errors import listing
from kinelex.report.tables import Table, number, percent

UNUSED = 1.05
"""A policy hardly uses an input whose loss raises its error by less than this factor."""


def headline(score: Score) -> str:
    kind = {True: "held-out ", False: "TRAINING ", None: ""}[score.held_out]
    count = len(score.episodes)
    return (
        f"On {count} {kind}episode{'s' * (count > 1)}, where holding still scores 1 and lower is better: energy ratio "
        f"{_ratio(score.energy_ratio, score.energy_interval)}, error ratio "
        f"{_ratio(score.error_ratio, score.error_interval)}."
    )


def remarks(score: Score) -> list[str]:
    """What the figures mean, the most important first."""
    lines = []
    if score.held_out is False:
        lines.append(
            "The policy learnt from these episodes, so this flatters it. Training holds episodes out only if there are "
            "five or more, and several with the same prompt."
        )
    if score.held_out is None:
        lines.append("The policy does not say what it learnt from. Choose episodes that it never saw with --episodes.")
    if min(score.energy_ratio, score.error_ratio) >= 1:
        lines.append(
            "It predicts no better than holding still. Train for longer or on more episodes before running it."
        )
    lines.append(f"Carrying on at the last speed has an error ratio of {score.continuing_ratio:.2f}.")
    for name, factor in score.reliance.items():
        verdict = "hardly uses" if factor < UNUSED else "uses"
        lines.append(f"It {verdict} {name}: with another episode's picture it errs {factor:.2f} times as much.")
    if score.history_reliance is not None:
        lines.append(f"Without its history it errs {score.history_reliance:.2f} times as much.")
    if refused := sum(score.refusals.values()):
        lines.append(f"It refused {refused} of {refused + score.moments} moments. The first: {score.first_refusal}")
    else:
        lines.append(f"It refused none of {score.moments} moments.")
    lines.append(f"Its limits changed {percent(score.limited_share)} of its steps.")
    return lines


def by_dimension(score: Score) -> Table:
    rows = [
        [d.name, _ratio(d.energy_ratio), _ratio(d.error_ratio), number(d.largest_jump), number(d.demonstrated_jump)]
        for d in score.by_dimension
    ]
    caption = (
        f"Episodes {listing(score.episodes)}, over the first half of each chunk. A jump is a change from one command "
        "to the next, in the dimension's unit. Predicting well is no proof that the task gets done."
    )
    return Table("By dimension", ["", "energy ratio", "error ratio", "largest jump", "demonstrated"], rows, caption)


def _ratio(value: float | None, interval: tuple[float, float] | None = None) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" if interval is None else f"{value:.2f} ({interval[0]:.2f} to {interval[1]:.2f})"
