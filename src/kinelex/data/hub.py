"""Datasets on the Hugging Face Hub, fetched file by file into its cache."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from kinelex.base.errors import KinelexError

ROW_FILES = ("meta/*", "data/*.parquet", "action_space.*")


def fetcher(name: str) -> Callable[[Sequence[str]], Path] | None:
    """If `name` is a Hub name and not a path, a function that fetches files by pattern and returns their root."""
    match = re.fullmatch(r"(hf://(?:datasets/)?)?(\w[\w.-]*)/([\w.-]+)(?:@([\w./-]+))?", name)
    if match is None:
        return None
    scheme, owner, repository, revision = match.groups()
    if not scheme and (Path(owner).exists() or re.search(r"\.[a-z]\w*$", repository)):
        return None

    def fetch(patterns: Sequence[str]) -> Path:
        from huggingface_hub import snapshot_download

        nonlocal revision
        try:
            folder = snapshot_download(
                f"{owner}/{repository}", repo_type="dataset", revision=revision, allow_patterns=list(patterns)
            )
        except Exception as error:
            raise KinelexError(
                f"{name} does not exist here, and could not be fetched from the Hub ({type(error).__name__}). "
                "Check the name and the connection; a private dataset needs `hf auth login`."
            ) from error
        revision = Path(folder).name  # videos come from the same commit as the rows
        return Path(folder)

    return fetch
