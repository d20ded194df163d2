"""From the measurements to an answer in words: a head, and what precision, length and ambiguity say."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from kinelex.analysis.ambiguity import Ambiguity
from kinelex.analysis.representations import Baseline, Representation
from kinelex.analysis.trial import HeadResult, Ruling, tie_margin


@dataclass(frozen=True)
class Reason:
    topic: Literal["trial", "precision", "length", "ambiguity", "horizon"]
    basis: Literal["measured", "rule of thumb"]
    text: str


@dataclass(frozen=True)
class Recommendation:
    """`representation`, `head` and `command` are `None` unless a trial showed a winner."""

    summary: str
    representation: str | None
    head: str | None
    ties: list[str]
    """The heads that the trial could not tell from it."""
    horizon: int
    execute_steps: int
    tokenizer: str | None
    """The shortest of the codes that a model learnt best, among those that keep up and beat the baselines."""
    command: str | None
    reasons: list[Reason]


def recommend(
    ruling: Ruling | None,
    representations: Sequence[Representation],
    baseline: Baseline,
    ambiguity: Ambiguity,
    *,
    horizon: int,
    fps: float,
    source: Sequence[str],
    tried: bool,
) -> Recommendation:
    """`source` holds the words that name the data on a command line. `tried` says whether a trial was run."""
    heads = [] if ruling is None else ruling.heads
    advised = next((head for head in heads if head.standing == "advised"), None)
    ties = [head.name for head in heads if head.standing == "tie"]
    writer = None if ruling is None else _best_writer(ruling)
    execute = max(1, horizon // 2)
    timing = (
        f"The figures are for chunks of {horizon} steps ({horizon / fps:.2g} s), of which {execute} are executed while "
        "the next is inferred. About a second is usual; give --horizon to try another."
    )
    reasons = [
        *([] if ruling is None else [Reason("trial", "measured", _trial(ruling, writer))]),
        *_codes([row for row in representations if row.wrong_token], baseline),
        Reason("ambiguity", "measured", ambiguity.explanation + _averaging(ruling, ambiguity)),
        Reason("horizon", "rule of thumb", timing),
    ]
    command = None
    if advised is not None:
        command = shlex.join(["kinelex", "train", *source, *advised.options, "--out=policy"])
    return Recommendation(
        summary=_no_winner(ruling, tried) if advised is None else _winner(advised, ties),
        representation=None if advised is None else advised.representation,
        head=None if advised is None else advised.name,
        ties=ties,
        horizon=horizon,
        execute_steps=execute,
        tokenizer=None if writer is None else writer.representation,
        command=command,
        reasons=reasons,
    )


def _winner(head: HeadResult, ties: list[str]) -> str:
    if head.representation == "continuous":
        choice = f"Use continuous actions with the {head.name} head."
    else:
        choice = f"Use a model that writes {head.representation} tokens."
    return f"{choice} It ties with {_joined(ties)}, and takes no more steps." if ties else choice


def _no_winner(ruling: Ruling | None, tried: bool) -> str:
    if not tried:
        return "No head was trained, so none is advised. With the train extra, compare runs a trial that decides."
    if ruling is None:
        return "No head could be trained and scored, so none is advised. The reasons follow."
    if all(head.standing == "too slow" for head in ruling.heads):
        return "No head keeps up with the control rate. Use a quicker model, or a longer horizon."
    if ruling.episodes < 2:
        return "One held-out episode cannot tell the heads apart, so none is advised. Record ten episodes or more."
    if any(head.standing == "averages" for head in ruling.heads):
        return "Only heads that average learnt this data, but it has forks, so none is advised. Give more --minutes."
    return (
        "Nothing clearly beats holding still or the mean action, so no head is advised. Check that the observations "
        "belong to the actions, declare any deltas or velocities with --space, or give more --minutes."
    )


def _best_writer(ruling: Ruling) -> HeadResult | None:
    proven = [head for head in ruling.heads if head.standing not in ("too slow", "unproven")]
    writers = [head for head in proven if head.representation != "continuous"]
    best = min(map(ruling.ratio, writers), default=0)
    limit = best + tie_margin(best, ruling.ranked_by)
    tied = [head for head in writers if ruling.ratio(head) <= limit or head.standing == "advised"]
    return min(tied, key=lambda head: head.sequential_steps, default=None)


def _trial(ruling: Ruling, writer: HeadResult | None) -> str:
    first = ruling.heads[0]
    text = (
        f"On {ruling.episodes} held-out episode{'s' * (ruling.episodes > 1)}, {first.name} has an {ruling.ranked_by} "
        f"ratio of {ruling.ratio(first):.2f}, where holding still has 1 and the mean action {ruling.mean_ratio:.2f}."
    )
    if writer is not None and writer is not first:
        text += f" If a model must write tokens, use {writer.representation}, which reached {ruling.ratio(writer):.2f}."
    if first.closed_loop is None:
        return f"{text} No head was run in closed loop."
    return f"{text} In closed loop, {first.name} had {first.closed_loop.success_rate:.0%} success."


def _averaging(ruling: Ruling | None, ambiguity: Ambiguity) -> str:
    if ambiguity.has_forks:
        return " Regression would average those paths into one that nobody took."
    if ruling is None or ruling.heads[0].standing != "advised":
        return ""
    if ruling.averaging_is_safe:
        return " An average is safe here."
    return " Forks can hide in the motion that no head predicts, so a head that samples is preferred."


def _codes(rows: Sequence[Representation], baseline: Baseline) -> list[Reason]:
    """The span of the tokenizers' errors and lengths."""
    if not rows:
        return []
    errors = [f"{row.name} {row.relative_rmse:.1%}" for row in sorted(rows, key=lambda row: row.relative_rmse)]
    precision = (
        f"Numbers lose nothing. Tokens err by these shares of a half range: {', '.join(errors)}. Holding still errs by "
        f"{baseline.hold_still_relative_rmse:.1%}."
    )
    by_length = sorted(rows, key=lambda row: row.tokens_mean)
    shortest = by_length[0]
    length = (
        f"Tokens in a chunk: {', '.join(f'{row.name} {row.tokens_mean:.0f}' for row in by_length)}. To keep up, a "
        f"model that writes {shortest.name} may take {shortest.ms_per_step:.3g} ms a token."
    )
    if slow := [row.name for row in by_length if row.keeps_up is False]:
        length += f" Your model's speed rules out {_joined(slow)}."
    return [Reason("precision", "measured", precision), Reason("length", "measured", length)]


def _joined(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"
