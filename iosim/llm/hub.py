"""Small files of a model on the Hugging Face hub, or in its local cache."""

import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from iosim.errors import FileError, InputError, MissingError

TIMEOUT_S = 5
CONFIG = "config.json"
_BY_HAND = f"download its {CONFIG} and give the path"
_NAME = r"(?P<name>(?:\w[\w.-]*/)??\w[\w.-]*)"
_NAME_AT = re.compile(rf"(?:hf://)?{_NAME}(?:@(?P<revision>[\w./+-]+))?", re.ASCII)
_SITE = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/([^?#]*).*", re.IGNORECASE)
_PAGE = re.compile(
    rf"{_NAME}(?:/(?:tree|blob|resolve|raw|commits?)/(?P<revision>(?:refs/\w+/)?[\w.%+-]+)"
    r"(?P<path>(?:/\w[\w.-]*)*)|/(?:discussions|tree)(?:/\w+)?)?",
    re.ASCII,
)
_FILE = re.compile(r"\.(json|md|txt|py|jinja|model|safetensors|gguf|bin|pt|pth|onnx)$")


class Address(NamedTuple):
    name: str
    revision: str | None = None
    folder: str = ""  # within the repository, with its closing slash

    def __str__(self) -> str:
        return self.name + (f"@{self.revision}" if self.revision else "")


class Fetched(NamedTuple):
    path: Path
    is_cached_copy: bool  # the hub would not say whether it is the newest


class NoSuchFileError(MissingError):
    """The model is on the hub, without that file."""


def page_address(text: str) -> Address | None:
    """The model behind any of its pages on the hub's site, or None if this is no such address."""
    if not (site := _SITE.fullmatch(text.strip())):
        return None
    page = _PAGE.fullmatch(site[1].strip("/"))
    if not page or site[1].startswith(("datasets/", "spaces/", "collections/")):
        raise InputError(f"{text[:120]} is no model's page. Give a name, as in org/model@revision.")
    folders = (page["path"] or "").split("/")[1:]
    if folders and _FILE.search(folders[-1]):
        folders.pop()
    revision = page["revision"] and unquote(page["revision"])
    return Address(page["name"], revision, "".join(f"{folder}/" for folder in folders))


def name_address(text: str) -> Address | None:
    found = _NAME_AT.fullmatch(text.strip())
    return Address(found["name"], found["revision"]) if found else None


def fetch(address: Address, file: str, ask: bool = True) -> Fetched:
    """A copy in the local cache serves if the hub is down or refuses, or is not to be asked."""
    try:
        import huggingface_hub as hub
    except ImportError:
        raise FileError(
            f"There is no file or folder {address}, and hub names need huggingface_hub. "
            f"Run `pip install huggingface_hub`, or {_BY_HAND}."
        ) from None
    wanted = address.name, address.folder + file
    at = {"revision": address.revision} if address.revision else {}
    failure: InputError = NoSuchFileError(f"The local cache has no {file} for {address}.")
    try:
        if ask:  # asking first fails at once where a download would retry for half a minute
            hub.get_hf_file_metadata(hub.hf_hub_url(*wanted, **at), timeout=TIMEOUT_S)
            return Fetched(Path(hub.hf_hub_download(*wanted, etag_timeout=TIMEOUT_S, **at)), False)
    except hub.errors.HFValidationError:
        raise InputError(
            f"There is no file or folder {address}, and it is no hub name. Check the spelling."
        ) from None
    except Exception as error:  # which ones depends on the HTTP client that the hub library uses
        if isinstance(failure := _failure(error, address, wanted[1]), NoSuchFileError):
            raise failure from None
    if isinstance(cached := hub.try_to_load_from_cache(*wanted, **at), str):
        return Fetched(Path(cached), True)
    raise failure


def _failure(error: Exception, address: Address, file: str) -> InputError:
    from huggingface_hub import errors

    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        reason = f"{address} is gated. Accept its terms on the hub and set HF_TOKEN, or {_BY_HAND}"
    elif isinstance(error, errors.RepositoryNotFoundError):
        reason = (
            f"There is no file or folder {address}, and the hub shows no model of that name. "
            "Check the spelling, or set HF_TOKEN if it is private"
        )
    elif address.revision and isinstance(error, errors.RevisionNotFoundError):
        reason = f"{address.name} has no revision {address.revision}. Give a branch, tag or commit"
    elif status == 404:
        return NoSuchFileError(
            f"The hub has no {file} for {address}. Name a model in transformers' format."
        )
    elif status:
        reason = f"The hub refused {address} with status {status}. Try later, or {_BY_HAND}"
    else:
        reason = (
            f"There is no file or folder {address}, and the hub cannot be reached "
            f"({type(error).__name__}). Check the connection, or {_BY_HAND}"
        )
    return InputError(f"{reason}.")
