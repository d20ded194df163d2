"""Results on the terminal. Users' text is printed as it is, never as markup or control codes."""

from collections.abc import Mapping, Sequence

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from kinelex.analysis.comparison import Comparison, Fitted
from kinelex.analysis.health import Finding, Inspection, Summary
from kinelex.analysis.prediction import Score
from kinelex.analysis.scores import Evaluation, Paired, Profile
from kinelex.base.errors import listing, printable
from kinelex.report import score as words
from kinelex.report import tables

_STYLES = {"fault": "bold red", "warning": "yellow", "note": "dim"}


def _console() -> Console:
    console = Console(highlight=False)
    return console if console.is_terminal else Console(width=130)


def say(text: str, style: str = "", label: str = "", label_style: str = "bold") -> None:
    _console().print(Text.assemble((label, label_style), (printable(text), style)), soft_wrap=True)


def show_table(table: tables.Table) -> None:
    if not table.rows:
        return
    grid = rich.table.Table(box=box.SIMPLE_HEAD, padding=(0, 0), pad_edge=False, show_edge=False)
    for i, column in enumerate(table.columns):
        grid.add_column(
            Text(printable(column)),
            justify="left" if i == 0 or column in ("meaning", "columns") else "right",
            overflow="fold",
        )
    for row in table.rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    say(f"\n{table.title}", "bold")
    _console().print(grid)
    if table.caption:
        say(table.caption, "dim")


def show_inspection(inspection: Inspection) -> None:
    _show_dataset(inspection.dataset, inspection.findings)
    show_table(tables.columns(inspection))
    show_table(tables.dimensions(inspection))


def show_comparison(result: Comparison) -> None:
    _show_dataset(result.dataset, result.findings)
    say(f"\n{result.recommendation.summary}", "bold green")
    for reason in result.recommendation.reasons:
        say(reason.text, label=f"- {reason.topic}: ")
    if result.recommendation.command is not None:
        say(result.recommendation.command, label="Next: ")
    show_table(tables.heads(result))
    show_table(tables.overview(result))
    for name, why in result.refused.items():
        say(why, label=f"{printable(name)} refused: ")
    show_table(tables.what_ifs(result))
    show_table(tables.forks(result))


def show_fit(fitted: Fitted) -> None:
    tokens = fitted.tokens
    say(f"Saved {fitted.name} in {fitted.folder}: {fitted.vocab_size:,} ids, chunks of {fitted.horizon} steps.", "bold")
    say(
        f"{tokens.mean:.1f} tokens a chunk (p99 {tokens.p99:.0f}, largest {tokens.max}); "
        f"{tables.percent(fitted.clipped_share)} of the values are clipped."
    )
    for note in fitted.notes:
        say(note, label="note: ")
    errors = zip(fitted.dimensions, fitted.rmse, fitted.max_error, strict=True)
    rows = [[name, tables.number(rmse), tables.number(most)] for name, rmse, most in errors]
    show_table(
        tables.Table(
            "Error on the fitted data, in robot units",
            ["", "RMS", "largest"],
            rows,
            "`kinelex compare` measures on held-out episodes.",
        )
    )


def show_score(score: Score, *, by_dimension: bool = True) -> None:
    say(f"\n{words.headline(score)}", "bold")
    for remark in words.remarks(score):
        say(f"- {remark}")
    if by_dimension:
        show_table(words.by_dimension(score))


def show_evaluation(results: Mapping[str, Evaluation], difference: Paired | None, video: object) -> None:
    first = next(iter(results.values()))
    rows = [[name, *tables.closed_loop(result), tables.outcomes(result)] for name, result in results.items()]
    show_table(
        tables.Table(
            f"{first.episodes} episodes of {first.task}, with 95% intervals", ["", "success", "score", "outcomes"], rows
        )
    )
    for error in first.errors[:1]:
        say(error, label="An episode failed with: ")
    if difference is not None:
        low, high = difference.score_interval
        text = (
            f"score {difference.score_difference:+.3f} ({low:+.3f} to {high:+.3f}), "
            f"success {difference.success_difference:+.0%} (p = {difference.success_p_value:.2g})"
        )
        say(f"{difference.verdict}: {text}", label="The first, paired with the second: ")
    if video is not None:
        say(str(video), label="Video: ")


def show_profile(profile: Profile) -> None:
    say(
        f"median {profile.median_ms:.3g} ms, p99 {profile.p99_ms:.3g} ms a chunk on {profile.device}, "
        f"over {profile.calls:,} calls",
        "bold",
    )
    say(
        ", ".join(f"{stage} {share:.0%}" for stage, share in profile.stages.items())
        + f"; {profile.sequential_steps:.3g} model steps"
    )
    if profile.within_tick:
        say(f"It keeps up, even synchronously: a tick is {profile.tick_ms:.3g} ms.", "green")
    elif profile.keeps_up:
        say(
            f"It keeps up with realtime=True, which allows {profile.budget_ms:.3g} ms; synchronously it would pause.",
            "green",
        )
    else:
        say(
            f"It does not keep up: {profile.budget_ms:.3g} ms are allowed. Export it, "
            "or use fewer model steps or a longer horizon.",
            "red",
        )


def _show_dataset(dataset: Summary, findings: Sequence[Finding]) -> None:
    say(f": {tables.shape(dataset)}", label=printable(dataset.name))
    if dataset.tasks:
        say(listing(dataset.tasks, 3), label="tasks: ")
    for finding in findings:
        say(f"{finding.message} {finding.remedy}", label=f"{finding.severity}: ", label_style=_STYLES[finding.severity])
