"""A model's files on the hub."""

from pathlib import Path, PurePosixPath

from tensorlogic import _hub
from tensorlogic._files import StrPath
from tensorlogic.errors import FormatError


def local_path(source: StrPath) -> StrPath:
    """Downloads a file of the hub. Any other path is returned as it is."""
    if (name := _hub.parse(source)) is None:
        return source
    if name.file is None:
        raise FormatError(
            f"'{source}' names no file. Write hf://owner/repo/file. For a Transformers model, "
            "use `tensorlogic plan` or pytorch.plan_generation."
        )
    return _fetch(name, f"'{source}'")


def download_beside(name: _hub.HubName, local: Path, location: str) -> None:
    """A file that the one of this `name` refers to, from the same commit as the copy at `local`."""
    path = PurePosixPath(name.file or "")
    commit = local.parents[len(path.parts) - 1].name
    sibling = name._replace(file=str(path.parent / location), revision=commit)
    _fetch(sibling, f"'{location}', the data of '{name.repo}/{path}'")


def _fetch(name: _hub.HubName, what: str) -> str:
    try:
        return _hub.download(name)
    except Exception as error:
        raise FormatError(f"Cannot download {what}. {_hub.reason(error, name)}") from error
