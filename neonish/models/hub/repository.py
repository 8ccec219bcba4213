"""The files of a published model: in a local folder, or in a repository on the Hugging Face hub."""

from __future__ import annotations

import json
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any, TypeGuard

from neonish.extras import require_extra
from neonish.files.atomic import replacing
from neonish.models.resnet import RESNETS

#: A folder, or the name of a repository on the hub.
Location = str | os.PathLike[str]

ADAPTER_CONFIG = "adapter_config.json"
SHORT_NAMES = {
    **{name: f"timm/{name}.a1_in1k" for name in RESNETS},
    "distilgpt2": "distilbert/distilgpt2",
    "gpt2": "openai-community/gpt2",
}


class MissingFile(FileNotFoundError):
    """The folder or the repository exists, and lacks a file."""


class Unreachable(OSError):
    """The hub gives no answer, and its cache on this machine lacks a file."""


class Repository:
    """A model's files. From the hub each is downloaded once, and all are of the same commit."""

    def __init__(self, name: Location, revision: str | None = None) -> None:
        folder = Path(name).expanduser()
        self.folder = folder if folder.is_dir() else None
        self.name = SHORT_NAMES.get(name, name) if self._is_remote(name) else os.fspath(name)
        self.revision = revision
        #: The optional files that neither the hub nor its cache could give or rule out.
        self.unreached: list[str] = []
        if self.folder and revision is not None:
            raise ValueError(f"{name} is a folder, which has no revision {revision!r}")
        if not self.folder and not (
            self._is_remote(name) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.name)
        ):
            raise FileNotFoundError(
                f"{name} is not a folder, nor an owner/name on the Hugging Face hub, nor one of "
                + ", ".join(SHORT_NAMES)
            )

    @classmethod
    def of(cls, name: Location | Repository, revision: str | None = None) -> Repository:
        """Several steps that share one repository see one commit, and meet an outage once."""
        return name if isinstance(name, Repository) else cls(name, revision)

    def _is_remote(self, name: Location) -> TypeGuard[str]:
        return self.folder is None and isinstance(name, str)

    def file(self, file: str) -> Path:
        """Where a file is on this machine."""
        if self.folder:
            if not (self.folder / file).is_file():
                raise MissingFile(f"the folder {self.name} has no {file}")
            return self.folder / file
        hub = require_extra("huggingface_hub", "pretrained", f"downloading {self.name}")
        if re.fullmatch(r"[0-9a-f]{40}", self.revision or ""):  # a commit never gains a file
            cached = hub.try_to_load_from_cache(self.name, file, revision=self.revision)
            if cached is hub._CACHED_NO_EXIST:  # documented, despite its underscore
                raise MissingFile(f"the repository {self.name} has no {file}")
        options = {"revision": self.revision, "local_files_only": bool(self.unreached)}
        try:
            path = Path(hub.hf_hub_download(self.name, file, **options))
        except Exception as error:  # the client passes on those of its HTTP library, among others
            raise self._explained(error, file) from error
        self.revision = path.parents[file.count("/")].name  # the cache has snapshots/COMMIT/file
        return path

    def optional(self, file: str) -> Path | None:
        """None if there is no such file, or if the hub cannot say: see `unreached`."""
        try:
            return self.file(file)
        except MissingFile:
            return None
        except Unreachable:
            self.unreached.append(file)
            return None

    @cached_property
    def config(self) -> dict[str, Any]:
        try:
            return read_json(self.file("config.json"))
        except MissingFile as error:
            if not self.optional(ADAPTER_CONFIG):
                raise
            hint = "it holds adapters: load their base model, and give that to load_lora"
            raise MissingFile(f"{error}, since {hint}") from None

    def _explained(self, error: Exception, file: str) -> OSError:
        from huggingface_hub import utils

        name, cause = self.name, error.__cause__ or error
        detail = " ".join(str(cause).split())
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(error, utils.GatedRepoError):
            return PermissionError(
                f"the repository {name} is gated: ask for access at "
                f"https://huggingface.co/{name}, and set HF_TOKEN to a token of that account"
            )
        if isinstance(error, utils.RepositoryNotFoundError):
            return FileNotFoundError(
                f"{name} is not a folder, and the Hugging Face hub shows no repository {name}: "
                "check its spelling, or if it is private, set HF_TOKEN"
            )
        if isinstance(error, utils.RevisionNotFoundError):
            return FileNotFoundError(f"the repository {name} has no revision {self.revision!r}")
        if status == 404:
            return MissingFile(f"the repository {name} has no {file}")
        if status is None and isinstance(error, utils.LocalEntryNotFoundError):
            return Unreachable(
                f"the Hugging Face hub cannot be reached for {file} of {name} ({detail})"
            )
        return OSError(f"the Hugging Face hub did not give {file} of {name}: {detail}")


def read_json(path: Path) -> dict[str, Any]:
    return json_object(path.read_bytes(), str(path))


def write_json(path: Path, value: dict[str, Any]) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(value, indent=2) + "\n", "utf-8")


def json_object(text: str | bytes, source: str) -> dict[str, Any]:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{source} is not JSON: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{source} does not hold a JSON object")
    return found


def fetch(name: Location, file: str, revision: str | None = None) -> Path:
    """The path of one of a model's files. From the hub, it is downloaded once and then cached."""
    return Repository(name, revision).file(file)
