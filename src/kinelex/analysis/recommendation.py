"""From the measurements to a choice of representation, head and horizon."""

from dataclasses import dataclass, replace
from typing import Literal

from kinelex.analysis.ambiguity import FALSE_ALARMS, Ambiguity
from kinelex.analysis.representations import Baseline, Representation
from kinelex.analysis.scores import HeadResult

PREDICTABLE = 0.15
"""Regression is advised only where the state leaves less than this share of the motion unexplained."""


@dataclass(frozen=True)
class Reason:
    basis: Literal["measured", "rule of thumb"]
    text: str


@dataclass(frozen=True)
class Recommendation:
    summary: str
    representation: str
    head: str
    horizon: int
    execute_steps: int
    tokenizer: str | None
    """The code to have a model write. Whether one can learn it on this data is not measured."""
    reasons: list[Reason]


def recommend(
    representations: list[Representation], baseline: Baseline, ambiguity: Ambiguity, horizon: int, fps: float
) -> Recommendation:
    head, reasons = _head(ambiguity)
    tokenizer, why = _tokenizer([row for row in representations if row.wrong_token], baseline)
    execute = max(1, horizon // 2)
    timing = (
        f"The figures are for chunks of {horizon} steps ({horizon / fps:.2g} s). About a second is usual: "
        "longer chunks are "
        "smoother and cheaper per second, shorter ones react sooner. Executing half leaves time to infer the next."
    )
    representation = "continuous"
    summary = f"{_choice(representation, head)} Predict {horizon} steps and execute {execute}."
    if tokenizer is not None:
        summary += f" If a model must write tokens, use {tokenizer}, but nothing here shows that a model can learn it."
    return Recommendation(
        summary, representation, head, horizon, execute, tokenizer, [*reasons, *why, Reason("rule of thumb", timing)]
    )


def revise(advice: Recommendation, heads: list[HeadResult]) -> Recommendation:
    """Add what trained heads, best first, showed. Only a clear closed-loop loss overrules the advice."""
    best, advised = heads[0], next((head for head in heads if head.name == advice.head), None)
    if best.closed_loop is None:
        text = (
            f"Of the trained heads, {best.name} has the best held-out energy score. That is a proxy: "
            "no head was run in closed loop."
        )
    else:
        text = f"In closed loop, {best.name} did best, with {best.closed_loop.success_rate:.0%} success."
    if advised is not None and advised.closed_loop is not None and advised.versus_best is not None:
        text += f" {advised.name} had {advised.closed_loop.success_rate:.0%}: {advised.versus_best.verdict}."
        if advised.versus_best.verdict == "worse":
            summary = advice.summary.replace(
                _choice(advice.representation, advice.head), _choice(best.representation, best.name)
            )
            advice = replace(advice, summary=summary, head=best.name, representation=best.representation)
    return replace(advice, reasons=[Reason("measured", text), *advice.reasons])


def _choice(representation: str, head: str) -> str:
    return f"Use {representation} {'actions' if representation == 'continuous' else 'tokens'} with the {head} head."


def _head(ambiguity: Ambiguity) -> tuple[str, list[Reason]]:
    found = Reason("measured", ambiguity.explanation)
    if ambiguity.share is None or ambiguity.unexplained is None:
        return "flow", [
            found,
            Reason(
                "rule of thumb", "A flow head is the safe choice: it is right whether or not there are several modes."
            ),
        ]
    if ambiguity.share > FALSE_ALARMS:
        rule = (
            "Squared error would average those chunks into one that nobody demonstrated. The cascade head picks one: "
            "it draws a few codewords and regresses the rest, so it writes no tokens. A flow head picks one too."
        )
        return "cascade", [found, Reason("rule of thumb", rule)]
    spread = Reason("measured", f"The state leaves {ambiguity.unexplained:.0%} of the following motion unexplained.")
    if ambiguity.unexplained < PREDICTABLE and not ambiguity.share:
        return "regression", [
            found,
            spread,
            Reason(
                "rule of thumb", "With one mode and little spread, regression loses nothing and takes one model call."
            ),
        ]
    rule = (
        "Modes can hide in that much spread, and the cascade head is right either way; so is flow, given more "
        "training. Regression is faster to run: try them with --train."
    )
    return "cascade", [found, spread, Reason("rule of thumb", rule)]


def _tokenizer(rows: list[Representation], baseline: Baseline) -> tuple[str | None, list[Reason]]:
    """One that is made to be learnt; failing that, the shortest of those that err little.

    Little is within twice the best error, or a tenth of holding still's, or 2.5%.
    """
    if not rows:
        return None, []
    limit = max(2 * min(row.relative_rmse for row in rows), 0.1 * baseline.hold_still_relative_rmse, 0.025)
    candidates = [row for row in rows if row.universal or row.relative_rmse <= limit]
    best, *others = sorted(candidates, key=lambda row: (not row.universal, row.tokens_mean))
    text = (
        f"{best.name} takes {best.tokens_mean:.1f} tokens a chunk (p99 {best.tokens_p99:.0f}, "
        f"which allows {best.ms_per_step:.3g} ms a token) "
        f"and errs by {best.relative_rmse:.1%} of a half range, "
        f"where holding still errs by {baseline.hold_still_relative_rmse:.1%}."
    )
    if others:
        text += (
            f" Next comes {others[0].name}, with {others[0].tokens_mean:.1f} tokens at {others[0].relative_rmse:.1%}."
        )
    unproven = (
        "Length and error say nothing of control. On a two-arm task, a model that wrote cascade's default ids did far "
        "better than one that wrote FAST's, or cascade's at a set precision. Test a token head in closed loop."
    )
    reasons = [Reason("measured", text), Reason("rule of thumb", unproven)]
    if not best.universal and best.relative_rmse > 0.25 * baseline.hold_still_relative_rmse:
        reasons.append(
            Reason(
                "rule of thumb",
                "That error is large beside the motion in a chunk. Ask for what you need with --tolerance or --rmse.",
            )
        )
    return best.name, reasons
