"""Datasets on the Hugging Face Hub, fetched file by file into its cache."""

from __future__ import annotations

import glob
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from kinelex.base.errors import KinelexError
from kinelex.base.storage import read_json

INFO = "meta/info.json"
LEROBOT_ROWS = ("meta/*", "data/*.parquet", "action_space.*")
LATER = ("*.mp4", "*.mkv", "*.webm", "*.avi", "*.mov", "*.gif", "*.png", "*.jpg", "*.jpeg", "*.pkl", "*.pt", "*.pth")
"""What is not needed to read the rows."""


class Repository:
    """One commit of a dataset. Its rows are downloaded to `root`, and its videos only when they are asked for."""

    def __init__(self, name: str, repository: str, revision: str | None) -> None:
        self._name, self._repository, self._revision = name, repository, revision
        with self._reporting():
            info = self._download([INFO]) / INFO
            if info.exists() and revision is None:
                self._use_version_tag(str(read_json(info).get("codebase_version")))
            self.root = self._download(LEROBOT_ROWS) if info.exists() else self._download(None)
        self._revision = self.root.name  # videos come from the same commit as the rows

    @classmethod
    def named(cls, name: str) -> Self | None:
        """The repository, if `name` is a Hub name and not a path."""
        match = re.fullmatch(r"(hf://(?:datasets/)?)?(\w[\w.-]*)/([\w.-]+)(?:@([\w./-]+))?", name)
        if match is None:
            return None
        scheme, owner, repository, revision = match.groups()
        if not scheme and (Path(owner).exists() or re.search(r"\.[a-z]\w*$", repository)):
            return None
        return cls(name, f"{owner}/{repository}", revision)

    def videos(self) -> list[Path]:
        """Where its videos lie once they are fetched. Without a connection, none are known but those at hand."""
        from huggingface_hub import list_repo_files

        with suppress(KinelexError), self._reporting():
            files = list_repo_files(self._repository, repo_type="dataset", revision=self._revision)
            return [self.root / file for file in files if file.startswith("videos/")]
        return []

    def fetch(self, path: Path) -> Path:
        """`path`, below `root`, once it is there."""
        if not path.exists():
            with self._reporting():
                self._download([glob.escape(path.relative_to(self.root).as_posix())])
        return path

    def _use_version_tag(self, version: str) -> None:
        """LeRobot reads the tag of the format's version, which `main` may have moved on from."""
        from huggingface_hub.errors import LocalEntryNotFoundError, RevisionNotFoundError

        self._revision = version
        try:
            self._download([INFO])
        except (RevisionNotFoundError, LocalEntryNotFoundError):
            self._revision = None

    def _download(self, patterns: Sequence[str] | None) -> Path:
        from huggingface_hub import snapshot_download

        folder = snapshot_download(
            self._repository,
            repo_type="dataset",
            revision=self._revision,
            allow_patterns=None if patterns is None else list(patterns),
            ignore_patterns=list(LATER) if patterns is None else None,
        )
        return Path(folder)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except KinelexError:
            raise
        except Exception as error:
            raise KinelexError(f"{self._name} does not exist here, and {_cause(error)}") from error


def _cause(error: BaseException) -> str:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, GatedRepoError):
            return "is gated on the Hub. Accept its terms on its page, and run `hf auth login`."
        if isinstance(cause, RevisionNotFoundError):
            return "the Hub has no such revision of it. Check what follows the @."
        if isinstance(cause, RepositoryNotFoundError):
            return "the Hub has no dataset of that name. Check the name; a private one needs `hf auth login`."
        if getattr(getattr(cause, "response", None), "status_code", None) == 429:
            return "the Hub is limiting your rate of requests. Wait some minutes, or run `hf auth login`."
        cause = cause.__cause__
    return f"could not be fetched from the Hub ({type(error).__name__}). Check the name and the connection."
