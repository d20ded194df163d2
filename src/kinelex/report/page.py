"""`report.html` and `report.json`."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from kinelex.analysis.comparison import Comparison
from kinelex.base.files import write_bytes
from kinelex.base.storage import PathLike, to_json
from kinelex.report import tables
from kinelex.report.plots import plots


def write_report(result: Comparison, folder: PathLike) -> Path:
    """Write both files into `folder`, and return the page's path. The page has no scripts and loads nothing."""
    templates = Environment(loader=PackageLoader("kinelex.report", "."), autoescape=True, undefined=StrictUndefined)
    page = templates.get_template("page.html").render(result=result, tables=tables, plots=plots(result))
    write_bytes(Path(folder) / "report.json", to_json(result))
    write_bytes(path := Path(folder) / "report.html", page.encode())
    return path
