"""A shared cache that is slow, dead or refusing costs one warning, and never the build."""

import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.store.helpers import has, hits, put, save
from ttchop_cache import StoreError, remote_io

pytestmark = pytest.mark.slow
ADDRESS = "s3://team/ttchop"


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        self.server.requests.append(self.command)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with suppress(OSError):
            getattr(self, self.server.fault)()

    do_GET = do_HEAD = do_PUT = answer

    def status(self, code, length=0):
        self.send_response(code)
        self.send_header("Content-Length", str(length))
        self.send_header("Last-Modified", "Mon, 05 Jan 2026 00:00:00 GMT")
        self.send_header("ETag", '"0"')
        self.end_headers()

    def silent(self):
        """No answer until the test is over, so a test that ends has not waited for one."""
        self.server.over.wait()

    def trickling(self):
        self.status(200, 100_000)
        while not self.server.over.wait(0.05):
            self.wfile.write(b".")

    def sluggish(self):
        self.server.over.wait(0.4)
        self.status(404)

    def cut_short(self):
        self.status(200, 100_000)

    def broken(self):
        self.status(500)

    def forbidden(self):
        self.status(403)

    def closed_to_writes(self):
        self.status(403 if self.command == "PUT" else 404)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(use_endpoint):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.over = [], threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        use_endpoint(server.server_port)
        yield server
        server.over.set()
        server.shutdown()


def build(store):
    with store:
        for number in range(100):
            assert not has(store, number)
            put(store, number)
        save(store, 0, "nightly")
        store.push_run("run-0")
        assert store.fetch_run("weekly") is None
        assert len(hits(store, 100)) == 100


@pytest.mark.parametrize("fault", ["silent", "trickling", "sluggish", "cut_short", "broken", "forbidden"])
def test_a_bad_server_is_soon_left_alone(new_store, server, warnings, monkeypatch, fault):
    monkeypatch.setattr(remote_io, "WAIT_BUDGET", 1.5)
    server.fault = fault
    build(new_store(remote=ADDRESS))
    assert [ADDRESS in warning and "\n" not in warning for warning in warnings] == [True]
    assert "test-secret" not in warnings[0]
    assert 0 < len(server.requests) < 40


def test_a_port_that_refuses_connections(new_store, use_endpoint, warnings):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        use_endpoint(held.getsockname()[1])
        build(new_store(remote=ADDRESS))
    assert [ADDRESS in warning for warning in warnings] == [True]


def test_reads_go_on_when_writes_are_refused(new_store, server, warnings, never_too_slow):
    server.fault = "closed_to_writes"
    build(new_store(remote=ADDRESS))
    assert server.requests.count("GET") >= 100
    assert ["not all results reached" in warning for warning in warnings] == [True]


def test_a_local_hit_waits_for_nothing_and_uploads_end(new_store, server, warnings):
    server.fault = "silent"
    with new_store(remote=ADDRESS) as store:
        put(store, 0)
        assert has(store, 0)
        assert not warnings
    assert ["not all results reached" in warning for warning in warnings] == [True]


def test_a_push_or_fetch_that_was_asked_for_fails_aloud(new_store, server, warnings, never_too_slow):
    server.fault = "forbidden"
    save(store := new_store(remote=ADDRESS), 0)
    for transfer in (store.push, store.fetch):
        with pytest.raises(StoreError, match=f"cannot use the shared cache {ADDRESS}.*403.*s3:ListBucket"):
            transfer()
    store.close()
    assert not warnings


def test_a_profile_is_said_to_be_unread(new_store, server, warnings, monkeypatch, never_too_slow):
    server.fault = "broken"
    # Without keys obstore asks for the machine's role, and it must ask this test's server.
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("AWS_PROFILE", "team")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    build(new_store(remote=ADDRESS))
    assert ["aws configure export-credentials" in warning for warning in warnings] == [True]


def test_the_command_exits_while_a_request_still_hangs(command, server):
    server.fault = "silent"
    assert "too slow" in command("cache", "fetch", "nightly", "--remote-cache", ADDRESS, code=3).stderr
