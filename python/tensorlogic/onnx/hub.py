"""`hf://` addresses, through the Hugging Face client and its cache."""

from pathlib import Path, PurePosixPath

from huggingface_hub import hf_hub_download, parse_hf_uri

from tensorlogic.errors import FormatError


def download(address: str) -> str:
    """The file's local path. The client shows its progress."""
    return _fetch(address, None, None)


def download_beside(address: str, local: Path, location: str) -> None:
    """A file that the one at `address` names, from the same commit as the copy at `local`."""
    depth = len(PurePosixPath(parse_hf_uri(address).path_in_repo).parts)
    _fetch(address, location, local.parents[depth - 1].name)


def _fetch(address: str, sibling: str | None, commit: str | None) -> str:
    try:
        uri = parse_hf_uri(address)
        if not uri.path_in_repo:
            raise ValueError("It names no file.")
        path = PurePosixPath(uri.path_in_repo)
        name = str(path if sibling is None else path.parent / sibling)
        return hf_hub_download(uri.id, name, repo_type=uri.type, revision=commit or uri.revision)
    except Exception as error:
        # The client raises its own errors, its HTTP library's and the system's.
        reason = " ".join(str(error).split()) or type(error).__name__
        what = f"'{address}'" if sibling is None else f"'{sibling}', the data of '{address}'"
        raise FormatError(
            f"Cannot download {what}: {reason}\nCheck the address (hf://owner/repo/file), your "
            "connection and your access (hf auth login), or give the path of a local file."
        ) from error
