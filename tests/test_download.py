import errno
import hashlib
import http.server
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from conftest import ROOT, make_pixels, read_tree
from nanoturbo import download
from nanoturbo.download import DownloadError, download_file, get_cache_directory, get_hub_url

CONTENT = make_pixels(1000).tobytes()
NEW_CONTENT = make_pixels(1000, seed=1).tobytes()


def hash_bytes(content):
    return hashlib.sha256(content).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves `server.content`. Each request first applies the next entry of `server.faults`."""

    def do_GET(self):
        server = self.server
        server.requests.append(SimpleNamespace(path=self.path, headers=self.headers))
        fault = server.faults.pop(0) if server.faults else {}
        body = fault.get("body", server.content)
        status = 200
        headers = {"ETag": f'"{hash_bytes(body)}"'} if server.sends_etag else {}
        is_current = self.headers["If-Range"] in (None, headers.get("ETag"))
        if (
            self.headers["Range"]
            and server.supports_range
            and (is_current or server.ignores_if_range)
        ):
            start = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
            status = 206 if start < len(body) else 416
            headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
            body = body[start:]
        self.send_response(fault.get("status", status))
        for name, value in (
            headers | {"Content-Length": len(body)} | fault.get("headers", {})
        ).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: fault.get("limit")])
        if "stall" in fault:
            fault["stall"].wait(60)

    def log_message(self, *args):
        pass


@contextmanager
def start_server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.content = CONTENT
        server.requests = []
        server.faults = []
        server.supports_range = True
        server.ignores_if_range = False
        server.sends_etag = True
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(autouse=True)
def server(monkeypatch):
    with start_server() as server:
        monkeypatch.setenv("HF_ENDPOINT", f"{server.url}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield server


@pytest.fixture(autouse=True)
def delays(monkeypatch):
    delays = []
    monkeypatch.setattr(download, "time", SimpleNamespace(sleep=delays.append))
    return delays


def download_bytes(sha256=None):
    return download_file(get_hub_url("a/b", "c"), "c", sha256).read_bytes()


def list_cache():
    """The cache's files, except the lock file, which is empty."""
    files = read_tree(get_cache_directory())
    assert files.pop(".c.lock") == b""
    return sorted(files)


def list_ranges(server):
    return [request.headers["Range"] for request in server.requests]


def interrupt_download(server):
    server.faults = [{"limit": 600}, {"status": 404}]
    with pytest.raises(DownloadError):
        download_bytes()
    server.requests.clear()


def test_download_happens_once_and_honors_hf_endpoint(server):
    assert [download_bytes(hash_bytes(CONTENT)) for _ in range(2)] == [CONTENT] * 2
    assert [request.path for request in server.requests] == ["/a/b/resolve/main/c"]
    assert list_cache() == ["c"]


def test_known_repository_uses_its_pinned_revision(monkeypatch):
    monkeypatch.delenv("HF_ENDPOINT")
    assert get_hub_url("google/ddpm-cifar10-32", "config.json") == (
        "https://huggingface.co/google/ddpm-cifar10-32/resolve/"
        "267b167dc01f0e4e61923ea244e8b988f84deb80/config.json"
    )


def test_name_may_contain_a_subdirectory(server):
    path = download_file(server.url, "a/unet/config.json")
    assert path == Path(os.environ["TORCH_HOME"], "hub/nanoturbo/a/unet/config.json")
    assert path.read_bytes() == CONTENT


@pytest.mark.parametrize(
    "fault, sha256, cause, status",
    [
        ({"status": 404}, None, "404", 404),
        ({"status": 401}, None, "HF_TOKEN", 401),
        ({}, "0", "checksum", None),
        ({"body": b"\n<!DOCTYPE html><p>Log in"}, None, "HTML", None),
        ({"body": b"Log in", "headers": {"Content-Type": "text/html; a=b"}}, None, "HTML", None),
    ],
)
def test_permanent_failure_is_named_and_not_retried_or_cached(server, fault, sha256, cause, status):
    server.faults = [fault]
    with pytest.raises(DownloadError, match=cause) as error:
        download_bytes(sha256)
    assert (error.value.status, len(server.requests), list_cache()) == (status, 1, [])


def test_transient_statuses_are_retried_with_backoff(server, delays):
    server.faults = [{"status": 500}, {"status": 503}]
    server.faults += [{"status": 429, "headers": {"Retry-After": value}} for value in (30, 9999)]
    assert download_bytes() == CONTENT
    assert delays == [1, 2, 30, 60]


@pytest.mark.parametrize("fault, cause", [({"status": 503}, "503"), ({"limit": 5}, "truncated")])
def test_retries_are_bounded(server, delays, fault, cause):
    server.supports_range = False
    server.faults = [fault] * 20
    with pytest.raises(DownloadError, match=cause):
        download_bytes()
    assert delays == [1, 2, 4, 8, 16]
    assert "c" not in list_cache()


def test_unreachable_host_fails_without_retries(delays):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(DownloadError, match="save it as") as error:
            download_file(f"http://127.0.0.1:{reserved.getsockname()[1]}/c", "c")
    assert (error.value.status, delays) == (None, [])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(limits=st.lists(st.integers(2, 80), max_size=12))
def test_dropped_transfers_resume_for_as_long_as_they_progress(server, limits):
    server.faults = [{"limit": limit} for limit in limits]
    server.requests.clear()
    assert download_bytes() == CONTENT
    offsets = [sum(limits[:count]) - count for count in range(1, len(limits) + 1)]
    assert list_ranges(server) == [None, *(f"bytes={offset}-" for offset in offsets)]
    assert list_cache() == ["c"]
    (get_cache_directory() / "c").unlink()


def test_stalled_transfer_times_out_and_resumes(server, monkeypatch):
    monkeypatch.setattr(download, "SOCKET_TIMEOUT", 0.5)
    stall = threading.Event()
    server.faults = [{"limit": 600, "stall": stall}]
    assert download_bytes() == CONTENT
    stall.set()
    assert list_ranges(server)[-1] == "bytes=599-"


@pytest.mark.parametrize("content", [NEW_CONTENT, NEW_CONTENT[:100]], ids=["same size", "shorter"])
@pytest.mark.parametrize("ignores_if_range", [False, True])
@pytest.mark.parametrize("sends_etag, has_checksum", [(True, False), (False, True), (False, False)])
def test_changed_file_is_never_mixed_with_a_partial_one(
    server, content, ignores_if_range, sends_etag, has_checksum
):
    server.sends_etag = sends_etag
    server.ignores_if_range = ignores_if_range
    interrupt_download(server)
    server.content = content
    assert download_bytes(hash_bytes(content) if has_checksum else None) == content
    assert list_cache() == ["c"]


def test_server_that_ignores_range_restarts_the_file(server):
    interrupt_download(server)
    server.supports_range = False
    assert download_bytes() == CONTENT
    assert list_ranges(server) == ["bytes=599-"]


def test_html_page_does_not_discard_a_partial_download(server):
    interrupt_download(server)
    server.faults = [{"body": b"<html>Log in"}]
    with pytest.raises(DownloadError, match="HTML"):
        download_bytes()
    assert download_bytes() == CONTENT
    assert list_ranges(server) == ["bytes=599-"] * 2


def test_killed_download_is_resumed_and_its_leftovers_are_removed(server):
    stall = threading.Event()
    server.content = CONTENT * 3000
    server.faults = [{"limit": 2_000_000, "stall": stall}]
    code = "from nanoturbo.download import *; download_file(get_hub_url('a/b', 'c'), 'c')"
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT) as process:
        path = get_cache_directory() / "c"
        while process.poll() is None and download.get_downloaded_size(path) < 1_000_000:
            time.sleep(0.01)
        process.kill()
    stall.set()
    path.with_name(f".c.{process.pid}.partial").write_bytes(b"from the first release")
    assert download_bytes() == server.content
    assert int(list_ranges(server)[1][6:-1]) >= 999_999
    assert list_cache() == ["c"]


def test_concurrent_callers_share_one_download(server):
    stall = threading.Event()
    server.faults = [{"limit": 600, "stall": stall}]
    threading.Timer(0.2, stall.set).start()
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(download_bytes, [None] * 3)) == [CONTENT] * 3
    assert list_ranges(server) == [None, "bytes=599-"]


def test_token_goes_only_to_the_hub_and_range_follows_a_redirect(server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_example\n")
    with start_server() as storage:
        server.faults = [{"status": 302, "headers": {"Location": f"{storage.url}/c"}}] * 2
        storage.faults = [{"limit": 600}]
        assert download_bytes() == CONTENT
        download_file(f"{storage.url}/d", "d")
    assert [r.headers["Authorization"] for r in server.requests] == ["Bearer hf_example"] * 2
    assert [r.headers["Authorization"] for r in storage.requests] == [None] * 3
    assert list_ranges(storage) == [None, "bytes=599-", None]


def test_read_only_cache_serves_its_files_and_missing_ones_go_elsewhere(
    server, monkeypatch, capsys
):
    def raise_read_only(**kwargs):
        raise OSError(errno.EROFS, "Read-only file system")

    get_cache_directory().mkdir(parents=True)
    (get_cache_directory() / "cached").write_bytes(b"weights")
    monkeypatch.setattr(tempfile, "TemporaryFile", raise_read_only)  # chmod does not bind root
    assert download_file(server.url, "cached").read_bytes() == b"weights"
    assert [download_bytes(), download_bytes()] == [CONTENT] * 2
    assert len(server.requests) == 1
    assert read_tree(get_cache_directory()) == {"cached": b"weights"}
    assert "temporary directory" in capsys.readouterr().err
    download.create_temporary_cache().cleanup()
    download.create_temporary_cache.cache_clear()
