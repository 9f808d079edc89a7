"""Finding a classifier by name: a folder on this machine, or else a repository on the Hugging Face hub."""

import os
import re
from contextlib import suppress
from pathlib import Path

from mpd.encoders import hosted, stored
from mpd.encoders.opening import is_url
from mpd.encoders.stored import PROBES
from mpd.errors import MPDError
from mpd.network import hub
from mpd.storage.folder import MANIFEST, encoders_of, listed_stages, reading

_REPOSITORY = re.compile(r"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>\S+))?", re.ASCII)


class NotOnHubError(MPDError):
    """No classifier of this name could be found."""


def find_folder(name: str | os.PathLike[str], remote_encoder: bool = False) -> Path:
    """The folder called `name`. If there is none, `owner/repository[@revision]` is fetched from the hub.

    A name that starts with a folder on this machine is a path, so a typo in it is never sent anywhere.
    `remote_encoder` allows a repository whose encoder is at a URL, for a caller that gives its own.
    """
    path = Path(name)
    found = _REPOSITORY.fullmatch(path.as_posix())
    if not found or os.path.exists(found["owner"]) or os.fspath(name).startswith("."):
        return path
    repository = found["repository"]
    try:  # with no retries, as half a minute is too long to wait for a typo
        manifest, offline = hub.download_first(repository, MANIFEST, found["revision"], retry=False)
    except hub.HubError as error:
        raise NotOnHubError(f"{repository} does not exist as a folder, and {error}.") from error
    folder = manifest.parent
    with reading(folder):
        stages = listed_stages(folder)
        urls = list(filter(is_url, encoders := encoders_of(stages)))
    if urls and not (remote_encoder and urls == [stages[0]["readers"][0]["encoder"]] and len(stages) == 1):
        raise MPDError(
            f"{repository} would send your texts to an encoder at {urls[0]}. If you trust that server, "
            "download the repository to a folder, and give that."
        )

    def fetch(file: str) -> None:
        try:  # from the manifest's own commit, in case the repository has moved on since
            hub.download(repository, file, folder.name, offline)
        except hub.HubError as error:
            raise MPDError(f"Can't download {file} of {repository}: {error}.") from error

    for file in stages[0]["files"]:
        fetch(file)
    for encoder in (name for name in encoders if name not in urls):
        fetch(f"{encoder}/{stored.MANIFEST}")
        for file in () if stored.read_spec(folder / encoder).precision == hosted.PRECISION else stored.FILES:
            fetch(f"{encoder}/{file}")
        with suppress(MPDError):  # only some encoders have them
            fetch(f"{encoder}/{PROBES}")
    return folder
