import http.client
import os
import shutil
import subprocess
import sys

import obstore.store
import pytest

from tests.store.builds import Site
from ttchop_cache import Store, digest, remote_io


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def new_store(tmp_path, warnings):
    """Opens the store of that name under tmp_path."""
    opened = []

    def open_one(name="store", remote=None, **options):
        opened.append(Store(tmp_path / name, remote and str(remote), warn=warnings.append, **options))
        return opened[-1]

    yield open_one
    for store in opened:
        store.close()


@pytest.fixture
def store(new_store):
    return new_store()


@pytest.fixture
def command(tmp_path):
    """Runs the real command on the store that `store` opens, with none of the user's settings."""

    def run(*args, code=0, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("TTCHOP_")}
        done = subprocess.run(
            [sys.executable, "-m", "ttchop", *map(str, args)],
            cwd=tmp_path,
            env=environment | {"TTCHOP_CACHE_DIR": str(tmp_path / "store")} | variables,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == code, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run


@pytest.fixture
def use_endpoint(monkeypatch):
    """Points S3 at a port of this test. With keys and an endpoint given, obstore looks nothing up."""

    def use(port):
        for name in list(os.environ):
            if name.startswith("AWS_") or name.lower().endswith("_proxy"):
                monkeypatch.delenv(name)
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test-key")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test-secret")
        monkeypatch.setenv("AWS_REGION", "us-east-1")

    return use


@pytest.fixture(scope="package")
def moto_port():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    yield server.get_host_and_port()[1]
    server.stop()


class Shared:
    """A shared cache, with a way in that passes the store by."""

    def __init__(self, address, objects):
        self.address, self.objects = address, objects

    def __str__(self):
        return self.address

    def names(self, folder=""):
        return sorted(item["path"] for item in self.objects.list(f"v1/{folder}").collect())

    def read(self, name):
        return bytes(self.objects.get(name).bytes())


@pytest.fixture
def never_too_slow(monkeypatch):
    """Keeps this process from giving up a shared cache that is slow only because the machine is loaded."""
    monkeypatch.setattr(remote_io, "WAIT_BUDGET", 600.0)


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def shared(request, tmp_path, use_endpoint, never_too_slow):
    if request.param == "folder":
        return Shared(str(tmp_path / "team"), obstore.store.LocalStore(tmp_path / "team", mkdir=True))
    port, bucket = request.getfixturevalue("moto_port"), digest(bytes(tmp_path))
    use_endpoint(port)
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("PUT", f"/{bucket}")
    assert connection.getresponse().status == 200
    connection.close()
    address = f"s3://{bucket}/team/ttchop"
    return Shared(address, obstore.store.S3Store.from_url(address, client_options={"allow_http": True}))


@pytest.fixture(scope="package")
def cold(tmp_path_factory):
    """A site after one undisturbed build, tagged `first`. Its result is `cold.result`."""
    site = Site(tmp_path_factory.mktemp("cold"))
    site.result = site.build("--tag", "first")
    return site


@pytest.fixture
def site(tmp_path):
    """A site whose store is empty, and is the one that `store` and `command` open."""
    return Site(tmp_path)


@pytest.fixture
def warm(site, cold):
    """The same with the model and a copy of the store of `cold`."""
    shutil.copytree(cold.store, site.store)
    site.path = cold.path
    return site
