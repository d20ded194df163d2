"""Results as a page, each with its JSON. A page has no scripts and loads nothing."""

from base64 import b64encode
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from kinelex.analysis.comparison import Comparison
from kinelex.analysis.prediction import Score
from kinelex.base.files import write_bytes
from kinelex.base.storage import PathLike, to_json
from kinelex.report import score as words
from kinelex.report import tables
from kinelex.report.plots import plots
from kinelex.report.score_plots import score_plots


def write_report(result: Comparison, folder: PathLike) -> Path:
    """Write `report.html` and `report.json` into `folder`, and return the page's path."""
    page = _render("page.html", result=result, tables=tables, plots=plots(result), base64=b64encode)
    return _write(Path(folder) / "report.html", page, result)


def write_score(score: Score, folder: PathLike) -> Path:
    """Write `score.html` and `score.json` into `folder`, and return the page's path."""
    by_step, traces = score_plots(score)
    page = _render("score.html", score=score, words=words, by_step=by_step, traces=traces)
    return _write(Path(folder) / "score.html", page, score.figures())


def _render(template: str, **values: object) -> str:
    templates = Environment(loader=PackageLoader("kinelex.report", "."), autoescape=True, undefined=StrictUndefined)
    return templates.get_template(template).render(**values)


def _write(path: Path, page: str, record: object) -> Path:
    write_bytes(path.with_suffix(".json"), to_json(record))
    write_bytes(path, page.encode())
    return path
