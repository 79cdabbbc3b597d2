"""A folder of files, on this machine or on the Hugging Face hub."""

import glob
import importlib
import json
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
MAX_JSON_BYTES = 100_000_000  # safetensors' own limit for a header


def read_json(file: Path) -> dict[str, Any]:
    if (size := file.stat().st_size) > MAX_JSON_BYTES:
        raise ValueError(f"{file} has {size} bytes; the limit for JSON is {MAX_JSON_BYTES}")
    try:
        settings = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is damaged or incomplete: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{file} holds a {type(settings).__name__}; expected a JSON object")
    return settings


def name_inside(what: str, name: Any) -> str:
    """A file's name that a checkpoint gave, which must not lead out of the checkpoint's folder."""
    if not isinstance(name, str) or name.startswith("/") or ".." in name.split("/") or "\0" in name:
        raise ValueError(f"{what} is {name!r}; expected the name of a file inside the folder")
    return name


class Folder:
    """Files on the hub are downloaded when they are asked for, all from one commit.

    Args:
        path: A folder, or a model's name on the hub.
        subfolder: Where in it the files are.
        hub: Any of `HUB_OPTIONS`, for `huggingface_hub.snapshot_download`.
    """

    def __init__(self, path: Any, subfolder: Any = None, **hub: Any) -> None:
        name = os.fspath(path) if isinstance(path, os.PathLike) else path
        is_known = isinstance(name, str) and (
            os.path.isdir(name)
            or (re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) and not os.path.exists(name))
        )
        if not is_known:
            raise ValueError(f"path is {name!r}; expected a folder, or a model's name on the hub")
        if not isinstance(subfolder or "", (str, os.PathLike)):
            raise TypeError(f"subfolder is {subfolder!r}; expected a folder's name")
        self.name: str = name
        self.is_local = os.path.isdir(name)
        self._root, self._subfolder = Path(name), PurePosixPath(subfolder or "")
        self._hub, self._asked = hub, set[str]()

    def __str__(self) -> str:
        return os.path.join(self.name, *self._subfolder.parts)

    @property
    def path(self) -> Path:
        """Where the files that `fetch` has found lie on this machine."""
        return self._root / self._subfolder

    def fetch(self, *names: str) -> dict[str, Path]:
        """The paths of those among `names` that the folder has."""
        if not self.is_local and (new := set(names) - self._asked):
            self._download(sorted(new))
        return {name: self.path / name for name in names if os.path.isfile(self.path / name)}

    def read_json(self, name: str) -> dict[str, Any] | None:
        file = self.fetch(name).get(name)
        return None if file is None else read_json(file)

    def lacks(self, what: str) -> ValueError:
        """The error for a file that `fetch` did not find."""
        if not self.is_local and self._hub.get("local_files_only"):
            return ValueError(f"local_files_only is True, but the cache of {self} has {what}")
        return ValueError(f"path is {str(self)!r}, which has {what}")

    def _download(self, names: list[str]) -> None:
        hub = importlib.import_module("huggingface_hub")  # a folder on this machine needs no hub
        patterns = [glob.escape(str(self._subfolder / name)) for name in names]
        try:
            snapshot = hub.snapshot_download(self.name, allow_patterns=patterns, **self._hub)
        except OSError as error:
            place = "the cache" if self._hub.get("local_files_only") else "the hub"
            raise OSError(
                f"path is {self.name!r}, which is no folder, and could not be had from {place}: "
                f"{error}"
            ) from error
        self._root = Path(snapshot)
        self._hub["revision"] = self._root.name  # a snapshot's folder is named for its commit
        self._asked.update(names)
