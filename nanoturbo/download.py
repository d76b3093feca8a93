"""Resumable downloads into torch's hub directory.

A transfer accumulates in .NAME.download, which is renamed when it is complete and verified.
.NAME.version holds the ETag or date of that content, and .NAME.lock admits one process at a time.
"""

import glob
import hashlib
import http.client
import os
import ssl
import tempfile
import time
from functools import cache
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

import torch
from tqdm import tqdm

from nanoturbo.files import check_writable, lock_file, remove_stale_temporaries
from nanoturbo.messages import UserError, log_message
from nanoturbo.weights import HTML_START

HUB_REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "facebook/dinov2-large": "47b73eefe95e8d44ec3623f8890bd894b6ea2d6c",
    "google/ddpm-cifar10-32": "267b167dc01f0e4e61923ea244e8b988f84deb80",
    "nvidia/PixelDiT-ImageNet": "6584a95df021dd65e9e9257f671334c7bf1e4794",
    "stabilityai/sd-vae-ft-mse": "31f26fdeee1355a5c34592e401dd41e45d25a493",
    "timm/inception_v3.tv_in1k": "393d84cc85c467d8fbc0dc81a65c04e87a32572c",
}
RETRY_DELAYS = (1, 2, 4, 8, 16)  # seconds before each consecutive retry that made no progress
MAX_RETRY_AFTER = 60  # seconds; the limit on a server's Retry-After
SOCKET_TIMEOUT = 10
LOCK_TIMEOUT = 24 * 3600
CHUNK_SIZE = 1 << 20
TRANSFER_ERRORS = (ConnectionError, TimeoutError, ssl.SSLError, http.client.HTTPException)


class DownloadError(UserError):
    """`status` is the HTTP error status, or None if the failure had another cause."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def get_cache_directory() -> Path:
    return Path(torch.hub.get_dir()) / "nanoturbo"


def get_hub_endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def get_hub_url(repository: str, file: str) -> str:
    revision = HUB_REVISIONS.get(repository, "main")
    return f"{get_hub_endpoint()}/{repository}/resolve/{revision}/{file}"


@cache
def create_temporary_cache() -> tempfile.TemporaryDirectory[str]:
    """A private directory that is deleted when this process exits."""
    return tempfile.TemporaryDirectory(prefix="nanoturbo-")


def download_file(url: str, name: str, sha256: str | None = None) -> Path:
    """The path of `name` in the cache, downloaded from `url` unless it is already there."""
    path = get_cache_directory() / name
    if path.exists():
        return path
    try:
        check_writable(path.parent, "TORCH_HOME")
    except UserError as error:
        log_message(f"{error} Using a temporary directory for {name}.")
        path = Path(create_temporary_cache().name) / name
    try:
        with lock_file(get_hidden_path(path, "lock"), LOCK_TIMEOUT) as is_locked:
            if not is_locked:
                raise TimeoutError("another process is still downloading it")
            if not path.exists():
                log_message(f"Downloading {url} to {path}")
                remove_stale_temporaries(path.parent, glob.escape(path.name))
                download_with_retries(url, path, sha256)
    except (OSError, ValueError, http.client.HTTPException) as error:
        status = error.code if isinstance(error, HTTPError) else None
        remedy = f"save it as {get_cache_directory() / name} yourself"
        if status in (401, 403, 429) and is_hub_url(url):
            remedy = f"set HF_TOKEN to a valid token, or {remedy}"
        raise DownloadError(f"Cannot download {url} ({error}); {remedy}.", status) from error
    return path


def get_hidden_path(path: Path, extension: str) -> Path:
    return path.with_name(f".{path.name}.{extension}")


def is_hub_url(url: str) -> bool:
    return url.startswith(f"{get_hub_endpoint()}/")


def get_downloaded_size(path: Path) -> int:
    partial_path = get_hidden_path(path, "download")
    return partial_path.stat().st_size if partial_path.exists() else 0


def discard_partial_download(path: Path) -> None:
    for extension in ("download", "version"):
        get_hidden_path(path, extension).unlink(missing_ok=True)


def download_with_retries(url: str, path: Path, sha256: str | None) -> None:
    """Retry 429, 5xx and dropped transfers. A host that never responded is not retried."""
    delays = list(RETRY_DELAYS)
    largest_size = get_downloaded_size(path)
    has_responded = False
    while True:
        try:
            download_remainder(url, path, sha256)
            return
        except (URLError, *TRANSFER_ERRORS) as error:
            if get_downloaded_size(path) > largest_size:
                largest_size = get_downloaded_size(path)
                delays = list(RETRY_DELAYS)
            retry_after = 0
            if isinstance(error, HTTPError):
                error.close()
                is_transient = error.code == 429 or error.code >= 500
                header = error.headers.get("Retry-After", "")
                retry_after = min(int(header), MAX_RETRY_AFTER) if header.isdecimal() else 0
            else:
                is_transient = has_responded or not isinstance(error, URLError)
            if not (is_transient and delays):
                raise
            has_responded = True
            delay = max(delays.pop(0), retry_after)
            log_message(f"The download failed ({error}); retrying in {delay} s.")
            time.sleep(delay)


def download_remainder(url: str, path: Path, sha256: str | None) -> None:
    """Make one request for the bytes that are missing, then verify and rename the file."""
    partial_path = get_hidden_path(path, "download")
    version_path = get_hidden_path(path, "version")
    version = version_path.read_text() if version_path.exists() else ""
    # Resume only if a changed file would be detected. Requesting the last stored byte again
    # keeps the range valid when the transfer was complete but not yet renamed.
    offset = max(get_downloaded_size(path) - 1, 0) if version or sha256 else 0
    try:
        response = urlopen(create_request(url, offset, version), timeout=SOCKET_TIMEOUT)
    except HTTPError as error:
        if error.code != http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            raise
        error.close()
        discard_partial_download(path)
        raise ConnectionError("the file changed on the server") from error

    with response:
        if response.status != http.HTTPStatus.PARTIAL_CONTENT:
            is_html = response.headers.get_content_type() == "text/html"
            if is_html or HTML_START.match(response.peek(512)):
                raise ValueError("the server sent an HTML page")
            offset = 0
            discard_partial_download(path)
            version_path.write_text(get_version(response))
            partial_path.touch()
        elif get_version(response) != version:  # some servers ignore If-Range
            discard_partial_download(path)
            raise ConnectionError("the file changed on the server")
        write_response(response, partial_path, offset)

    if sha256 and hash_file(partial_path) != sha256:
        discard_partial_download(path)
        # Bytes from an earlier transfer may be at fault, so only a whole transfer is not retried.
        error_type = ConnectionError if offset else ValueError
        raise error_type("it does not match its checksum")
    partial_path.replace(path)
    discard_partial_download(path)


def create_request(url: str, offset: int, version: str) -> Request:
    request = Request(url)
    if offset:
        request.add_header("Range", f"bytes={offset}-")
        if version:
            request.add_header("If-Range", version)
    token = "".join(os.environ.get("HF_TOKEN", "").split())
    if token and is_hub_url(url):
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    return request


def get_version(response: http.client.HTTPResponse) -> str:
    """A value for If-Range, which does not accept a weak ETag; "" if the server sent none."""
    etag = response.headers.get("ETag", "")
    return etag if etag and not etag.startswith("W/") else response.headers.get("Last-Modified", "")


def write_response(response: http.client.HTTPResponse, partial_path: Path, offset: int) -> None:
    total_size = None if response.length is None else offset + response.length
    with (
        partial_path.open("r+b") as file,
        tqdm(total=total_size, initial=offset, unit="B", unit_scale=True, disable=None) as bar,
    ):
        file.seek(offset)
        while chunk := response.read1(CHUNK_SIZE):
            bar.update(file.write(chunk))
        file.flush()
        os.fsync(file.fileno())
    if total_size not in (None, partial_path.stat().st_size):
        raise ConnectionError("the transfer was truncated")


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
