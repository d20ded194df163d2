"""Heads that were trained equally and briefly, and the rule that chooses among them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from kinelex.analysis.ambiguity import Ambiguity
from kinelex.analysis.prediction import MARGIN, Ratio, Ratios
from kinelex.analysis.scores import Evaluation, Paired, paired

PREDICTABLE = 0.3
"""With an error ratio below this, an average stays close to what was really done."""
WELL_COVERED = 0.9
"""With near neighbours at this share of the moments, a fork would have been found."""
FORK_MARGIN = 0.2
"""Forks are few among the moments, so there a lead of this share of the leader's ratio counts, however small."""

type Standing = Literal["advised", "tie", "worse", "averages", "too slow", "unproven"]
type Criterion = Literal["energy", "error"]


@dataclass(frozen=True, kw_only=True)
class HeadResult:
    """Ratios are to the error of holding still, on held-out episodes, with 95% intervals over them."""

    name: str
    options: list[str]
    """Those of `kinelex train` that give this head."""
    representation: str
    training_steps: int
    sequential_steps: float
    latency_ms: float
    keeps_up: bool | None
    """With the user's time for a model step; `None` without one."""
    energy_ratio: float
    energy_interval: tuple[float, float] | None
    error_ratio: float
    error_interval: tuple[float, float] | None
    closed_loop: Evaluation | None = None
    versus_best: Paired | None = None
    standing: Standing = "unproven"


class Entrant(NamedTuple):
    result: HeadResult
    ratios: Ratios

    def ratio(self, criterion: Criterion) -> Ratio:
        return self.ratios.energy if criterion == "energy" else self.ratios.error

    @property
    def averages(self) -> bool:
        """Whether it gives one answer in one step, whatever the noise."""
        return self.result.sequential_steps == 1 and abs(self.ratios.energy.value - self.ratios.error.value) < 1e-4


@dataclass(frozen=True)
class Ruling:
    heads: list[HeadResult]
    """Best first."""
    ranked_by: Criterion
    averaging_is_safe: bool
    mean_ratio: float
    """The error ratio of always answering the mean action."""
    episodes: int
    """Those held out and scored."""

    def ratio(self, head: HeadResult) -> float:
        """The one that it was ranked by."""
        return head.energy_ratio if self.ranked_by == "energy" else head.error_ratio


def judge(entrants: Sequence[Entrant], ambiguity: Ambiguity) -> Ruling:
    """Advise the head with the fewest steps among those that tie for the lead; of equals, the first.

    At a fork only the energy ratio is fair, since the error ratio favours an average that nobody drove. Elsewhere the
    error ratio ranks control better.
    """
    ranked_by: Criterion = "energy" if ambiguity.has_forks else "error"
    safe = _averaging_is_safe(entrants, ambiguity)
    entrants = _paired_in_closed_loop(entrants)
    standings: dict[str, Standing] = {}
    for entrant in entrants:
        if reason := _ruled_out(entrant, ranked_by):
            standings[entrant.result.name] = reason
    if left := [entrant for entrant in entrants if entrant.result.name not in standings]:
        standings |= _ranked(left, ranked_by, averaging_is_safe=safe)

    def place(entrant: Entrant) -> tuple[bool, float, float]:
        head = entrant.result
        success = 0 if head.closed_loop is None else head.closed_loop.success_rate
        return standings[head.name] != "advised", -success, entrant.ratio(ranked_by).value

    heads = [replace(head, standing=standings[head.name]) for head, _ in sorted(entrants, key=place)]
    mean = max((entrant.ratios.mean for entrant in entrants), key=lambda own: len(own.residuals))
    return Ruling(heads, ranked_by, safe, mean.value, len(mean.residuals))


def _ruled_out(entrant: Entrant, ranked_by: Criterion) -> Standing | None:
    """Why a head cannot be advised, if it cannot. Success in closed loop outweighs the held-out ratios."""
    head = entrant.result
    if head.keeps_up is False:
        return "too slow"
    if head.versus_best is not None and head.versus_best.verdict == "worse":
        return "worse"
    if head.closed_loop is not None and head.closed_loop.success_rate > 0:
        return None
    own = entrant.ratio(ranked_by)
    if not (own.beats(entrant.ratios.still) and own.beats(entrant.ratios.mean)):
        return "unproven"
    has_forks = ranked_by == "energy"
    return "averages" if entrant.averages and has_forks else None


def _ranked(entrants: Sequence[Entrant], ranked_by: Criterion, *, averaging_is_safe: bool) -> dict[str, Standing]:
    """The standings of heads that are not ruled out. One of them is advised."""
    samplers = [entrant for entrant in entrants if not entrant.averages]
    samplers_only = bool(samplers) and not averaging_is_safe
    candidates = samplers if samplers_only else entrants
    leader = min((entrant.ratio(ranked_by) for entrant in candidates), key=lambda ratio: ratio.value)
    margin = tie_margin(leader.value, ranked_by)

    def standing(entrant: Entrant) -> Standing:
        if samplers_only and entrant.averages:
            return "averages"
        return "worse" if leader.beats(entrant.ratio(ranked_by), margin) else "tie"

    standings = {entrant.result.name: standing(entrant) for entrant in entrants}
    tied = [head for head, _ in entrants if standings[head.name] == "tie"]
    standings[min(tied, key=lambda head: head.sequential_steps).name] = "advised"
    return standings


def tie_margin(leader: float, ranked_by: Criterion) -> float:
    """How far behind the `leader`'s ratio another may be, and still tie."""
    return min(MARGIN, FORK_MARGIN * leader) if ranked_by == "energy" else MARGIN


def _averaging_is_safe(entrants: Sequence[Entrant], ambiguity: Ambiguity) -> bool:
    if ambiguity.has_forks:
        return False
    errors = [entrant.ratios.error.value for entrant in entrants if entrant.averages]
    return ambiguity.judged_share >= WELL_COVERED or min(errors, default=1) < PREDICTABLE


def _paired_in_closed_loop(entrants: Sequence[Entrant]) -> Sequence[Entrant]:
    """Each head that ran in closed loop, compared with the best of those that keep up."""
    runs = [head.closed_loop for head, _ in entrants if head.closed_loop is not None and head.keeps_up is not False]
    if not runs:
        return entrants
    best = max(runs, key=lambda run: (run.success_rate, run.score))

    def versus_best(run: Evaluation | None) -> Paired | None:
        return None if run is None or run is best else paired(run, best)

    return [Entrant(replace(head, versus_best=versus_best(head.closed_loop)), ratios) for head, ratios in entrants]
