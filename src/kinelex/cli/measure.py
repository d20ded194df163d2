"""The commands that need no PyTorch."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from kinelex.base.errors import KinelexError
from kinelex.cli.options import Asked, Json, Reading, Reused, Train, print_json

if TYPE_CHECKING:
    from kinelex.analysis.comparison import Comparison


def demo(*, out: Path = Path("out/demo"), train: Train = None, json: Json = False) -> None:
    """Compare on a built-in task: pass an obstacle on the left or on the right.

    Args:
        out: The folder for the demonstrations, report.html and report.json.
        train: Run the trial that picks a head; by default, if the train extra is installed.
    """
    import numpy as np

    from kinelex.actions.space_file import save_space
    from kinelex.base.files import writing
    from kinelex.data.obstacle import Obstacle

    data = Obstacle(fps=20).demonstrations(100)
    with writing(path := out / "obstacle.npz") as draft, draft.open("wb") as file:
        np.savez(file, action=data.actions, state=np.asarray(data.states), episode_ends=data.episode_ends, fps=20)
    save_space(data.space, space := out / "space.toml")
    compare(str(path), out=out, train=train, json=json, reading=Reading(space=space))


def inspect(
    data: str,
    /,
    *,
    horizon: int | None = None,
    write_space: Path | None = None,
    json: Json = False,
    reading: Reading = Reading(),
    reused: Reused = Reused(),
) -> None:
    """Show the shape, rate, meaning and health of a dataset.

    Args:
        data: A file, a folder or a Hub name.
        horizon: Steps in a chunk, for counting idle ones; one second by default.
        write_space: Write the guessed action space to this CSV, JSON or TOML file, to correct and keep.
    """
    import kinelex
    from kinelex.actions.space_file import save_space
    from kinelex.analysis.guess import guessed_space
    from kinelex.report.terminal import say, show_inspection

    dataset = reading.load(data)
    inspection = kinelex.inspect(dataset, horizon=horizon, statistics=reused.load())
    if write_space is not None:
        save_space(guessed_space(dataset.space, inspection.guesses), write_space)
    (print_json if json else show_inspection)(inspection)
    if write_space is not None and not json:
        say(f"\nWrote {write_space}. It holds guesses: correct them, add units and limits, and pass it as --space.")


def compare(
    data: str | None = None,
    /,
    *,
    out: Path = Path("out/compare"),
    horizon: int | None = None,
    tokenizers: str | None = None,
    max_tokens: int | None = None,
    ms_per_token: float | None = None,
    policy: Path | None = None,
    task: str | None = None,
    train: Train = None,
    heads: str | None = None,
    minutes: float = 0.2,
    inputs: str | None = None,
    eval_episodes: int = 100,
    json: Json = False,
    asked: Asked = Asked(),
    reading: Reading = Reading(),
    reused: Reused = Reused(),
) -> None:
    """Measure precision, length and ambiguity, and pick a head by a brief trial.

    Args:
        data: A file, a folder or a Hub name.
        out: The folder for report.html and report.json.
        horizon: Steps in a chunk; one second by default.
        tokenizers: The ones to compare, with commas; all by default.
        max_tokens: Report the share of chunks that need more.
        ms_per_token: What a step of your model takes. Whatever would fall behind the control rate is ruled out.
        policy: A saved policy to time, in place of --ms-per-token.
        task: A task that supplies the rate and action space, and also runs the heads in closed loop.
        train: Run the trial, and keep its heads in OUT/heads; by default, if the train extra is installed.
        heads: The recipes to train, with commas; by default five continuous ones, and a writer of each kind of token.
        minutes: Training time for each head.
        inputs: What the heads read, as in train; by default the state and the prompt.
        eval_episodes: Closed-loop episodes for each head.
    """
    import kinelex
    from kinelex.base.files import require_writable

    require_writable(out)
    if policy is not None:
        if ms_per_token is not None:
            raise KinelexError(f"Got --ms-per-token {ms_per_token:g} and --policy {policy}. Give only one of them.")
        timed = kinelex.profile(kinelex.load_policy(policy))
        ms_per_token = timed.median_ms / timed.sequential_steps
    result = kinelex.compare(
        reading.load_for(data, task, whole=task is not None),
        source=reading.source(data, task),
        ms_per_token=ms_per_token,
        inputs=inputs,
        task=task,
        train=train,
        heads=None if heads is None else heads.split(","),
        minutes=minutes,
        episodes=eval_episodes,
        out=out / "heads",
        horizon=horizon,
        tokenizers=None if tokenizers is None else tokenizers.split(","),
        max_tokens=max_tokens,
        statistics=reused.load(),
        show_progress=True,
        **asked.numbers(),
    )
    _publish(result, out, json)


def fit(
    data: str,
    /,
    *,
    out: Path,
    tokenizer: str = "cascade",
    horizon: int | None = None,
    relative: bool = False,
    vocab_size: int | None = None,
    normalize: str = "quantile",
    overwrite: bool = False,
    json: Json = False,
    asked: Asked = Asked(),
    reading: Reading = Reading(),
) -> None:
    """Fit a tokenizer on all episodes, and save it.

    Args:
        data: A file, a folder or a Hub name.
        out: The folder to save it in.
        tokenizer: bins, rt1, openvla, fast, bspline or cascade.
        horizon: Steps in a chunk; one second by default.
        relative: Code targets as offsets from the state, which encoding and decoding then need.
        vocab_size: The most ids to use.
        normalize: quantile, minmax, zscore or none.
        overwrite: Replace another tokenizer in OUT, which is kept as tokenizer.previous.safetensors.
    """
    from kinelex.report.terminal import show_fit
    from kinelex.workflows.fit import fit_and_save

    result = fit_and_save(
        reading.load(data),
        tokenizer,
        out,
        horizon=horizon,
        relative=relative,
        vocab_size=vocab_size,
        normalize=normalize,
        overwrite=overwrite,
        **asked.numbers(),
    )
    (print_json if json else show_fit)(result)


def encode(
    data: str,
    /,
    *,
    tokenizer: Path,
    out: str,
    engine: str = "local",
    address: str | None = None,
    json: Json = False,
    reading: Reading = Reading(),
) -> None:
    """Write the token ids of every chunk to Parquet, keyed by episode and frame. Run it again to resume.

    Args:
        data: A file, a folder, a Hub name or a URI.
        tokenizer: The folder that fit wrote.
        out: A folder or a URI.
        engine: local or ray.
        address: Your Ray cluster; without it, a local one is started.
    """
    import kinelex
    from kinelex.base.errors import printable

    result = kinelex.encode(
        data, tokenizer, out, engine=engine, address=address, show_progress=True, **reading.arguments()
    )
    if json:
        print_json(result)
    else:
        print(
            printable(f"Wrote the ids of {result.rows:,} chunks to {result.folder}, in {result.parts} Parquet files.")
        )


def _publish(result: Comparison, out: Path, json: bool) -> None:
    from kinelex.report.page import write_report
    from kinelex.report.terminal import say, show_comparison

    page = write_report(result, out)
    if json:
        print_json(result)
    else:
        show_comparison(result)
        say(str(page), label="\nFull report: ")
