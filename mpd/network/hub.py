"""Downloads from the Hugging Face hub, falling back to its local cache when the hub does not answer."""

import functools
import logging
from pathlib import Path

from mpd.errors import MPDError

log = logging.getLogger("mpd")


class HubError(MPDError):
    """The hub did not give a file. The message is a clause, for the caller to put in a sentence."""

    def __init__(self, message: str, absent: bool = False, gated: bool = False) -> None:
        super().__init__(message)
        self.absent, self.gated = absent, gated  # absent: the hub said that there is no such thing


def download_first(repository: str, file: str, revision: str | None, retry: bool) -> tuple[Path, bool]:
    """Get the file that pins a repository's commit, which is the name of the folder that it lies in.

    Returns its path, and whether the hub failed, in which case the other files must come from the cache too.
    With `retry`, a file that is not cached gets the client's own retries, which take about half a minute.
    """
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    cached = None
    try:
        url = hf_hub_url(repository, file, revision=revision)
        cached = try_to_load_from_cache(repository, file, revision=revision)
        if isinstance(cached, str) or not retry:
            get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return download(repository, file, revision, offline=False), False
    except Exception as error:  # the client raises the errors of several HTTP libraries, and ImportError
        failure = error if isinstance(error, HubError) else _explain(error, file, revision)
        removed = isinstance(error, errors.RevisionNotFoundError | errors.RemoteEntryNotFoundError)
        if removed or not isinstance(cached, str):
            raise failure from error
        if not constants.HF_HUB_OFFLINE:
            _warn_once(f"Using the cached copy of {repository}, because {failure}.")
        return Path(cached), True


def download(repository: str, file: str, revision: str | None, offline: bool) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(repository, file, revision=revision, local_files_only=offline))
    except Exception as error:
        if not offline:
            raise _explain(error, file, revision) from error
        # The cache also records the files that a commit is known not to have.
        if try_to_load_from_cache(repository, file, revision=revision) is None:
            raise HubError(f"the Hugging Face hub is not available, and {file} is not cached") from error
        raise HubError(f"its repository on the Hugging Face hub has no {file}", absent=True) from error


def _explain(error: BaseException, file: str, revision: str | None) -> HubError:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__  # why the hub did not answer
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return HubError("it is gated on the Hugging Face hub. Ask for access, and log in", gated=True)
    if isinstance(error, errors.RevisionNotFoundError):
        return HubError(f"it has no revision {revision} on the Hugging Face hub", absent=True)
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return HubError("the Hugging Face hub has no such repository, or it is private", absent=True)
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return HubError(f"its repository on the Hugging Face hub has no {file}", absent=True)
    if status == 404:  # as a mirror answers, without the hub's own error codes
        return HubError(f"the Hugging Face hub answered 404 (not found) for its {file}", absent=True)
    if status == 407:
        return HubError("the proxy wants a login (407). Check HTTPS_PROXY")
    if status == 429:
        return HubError("the Hugging Face hub answered 429 (too many requests). Wait, or log in")
    if status:
        return HubError(f"the Hugging Face hub answered {status}")
    if isinstance(error, errors.OfflineModeIsEnabled):
        return HubError("HF_HUB_OFFLINE is set, so the Hugging Face hub was not asked")
    if isinstance(error, OSError) and error.errno:
        return HubError(f"the download failed ({error.strerror}). Check the free space and the permissions")
    reason = str(error).strip().partition("\n")[0].rstrip(".")
    return HubError(f"the Hugging Face hub can't be reached ({type(error).__name__}: {reason})")


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
