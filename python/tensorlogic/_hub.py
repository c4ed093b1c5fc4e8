"""Names on the Hugging Face hub, however they are written, and why one cannot be read."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tensorlogic._extras import needing
from tensorlogic.errors import FormatError

_ADDRESS = re.compile(r"hf://|(https?://)?(www\.)?(huggingface|hf)\.co/", re.IGNORECASE)
_OWNER_AND_NAME = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)(@.+)?", re.ASCII)
# The oldest repositories have no owner.
_NAME_ALONE = re.compile(r"hf://([^/@]+)(?:@(.+?))?/?")
_FILE_SUFFIXES = (
    ".onnx",
    ".pt2",
    ".json",
    ".npz",
    ".csv",
    ".tsv",
    ".dot",
    ".graphml",
    ".txt",
    ".gv",
    ".dax",
    ".xml",
    ".mtx",
    ".stg",
    ".graph",
    ".metis",
)


class HubName(NamedTuple):
    repo: str
    revision: str | None = None
    # `None` for the whole repository.
    file: str | None = None
    repo_type: str = "model"


def parse(source: object) -> HubName | None:
    """`owner/repo`, `hf://owner/repo@revision/file` or a page's address. `None` for a path."""
    if not isinstance(source, str) or os.path.lexists(source):
        return None
    text = source.strip()
    if bare := _OWNER_AND_NAME.fullmatch(text):
        is_path = Path(bare[1]).is_dir() or bare[2].lower().endswith(_FILE_SUFFIXES)
        if is_path:
            return None
        text = f"hf://{text}"
    if alone := _NAME_ALONE.fullmatch(text):
        return HubName(alone[1], alone[2])
    if not _ADDRESS.match(text):
        return None
    with needing("onnx" if text.endswith(".onnx") else "transformers"):
        from huggingface_hub import parse_hf_uri
    try:
        uri = parse_hf_uri(text)
    except ValueError as error:
        raise FormatError(f"{error} Write owner/repo, or hf://owner/repo/file.") from None
    file = uri.path_in_repo
    if uri.revision and file and not PurePosixPath(file).suffix:
        # A branch's name has a slash.
        return HubName(uri.id, f"{uri.revision}/{file}", None, uri.type)
    return HubName(uri.id, uri.revision, file or None, uri.type)


def download(name: HubName) -> str:
    """The file's path in the client's cache. The client shows its progress."""
    from huggingface_hub import hf_hub_download

    return hf_hub_download(
        name.repo, name.file or "", repo_type=name.repo_type, revision=name.revision
    )


def status_of(error: BaseException | None) -> int | None:
    """The hub's answer, which the client may have wrapped in an error of its own."""
    while error is not None:
        if status := getattr(getattr(error, "response", None), "status_code", None):
            return int(status)
        error = error.__cause__
    return None


def reason(error: Exception, name: HubName) -> str:
    """For any error of the client, of its HTTP library or of the system."""
    from huggingface_hub import errors, is_offline_mode

    if isinstance(error, errors.GatedRepoError):
        return (
            f"The repository is gated. Accept its terms at huggingface.co/{name.repo}, "
            "and log in with `hf auth login`."
        )
    if status_of(error) == 429:
        return (
            "The hub's rate limit has been reached. Wait a few minutes, "
            "or log in with `hf auth login` for a higher one."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"It has no branch, tag or commit '{name.revision}'. Check what follows the @."
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"The repository has no file '{name.file}'. Check its path."
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            "There is no such folder here, and no such public repository on the hub. "
            "Check the name, or for a private model log in with `hf auth login`."
        )
    if is_offline_mode():
        return (
            "It is not in the cache, and HF_HUB_OFFLINE is set. Unset that, or give a local path."
        )
    said = " ".join(str(error).split()) or type(error).__name__
    return f"{said}\nCheck the name, your connection and your access (`hf auth login`)."
