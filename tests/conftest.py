import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def own_folders(tmp_path_factory, pytestconfig):
    """No test touches the user's store. Compiled kernels take minutes, so they last from run to run."""
    with pytest.MonkeyPatch.context() as patch:
        kernels = os.environ.get("TTCHOP_KERNEL_DIR") or pytestconfig.rootpath / ".pytest_cache" / "kernels"
        for name in [name for name in os.environ if name.startswith(("TTCHOP_", "PYTEST_ADDOPTS"))]:
            patch.delenv(name)
        patch.setenv("TTCHOP_CACHE_DIR", str(tmp_path_factory.mktemp("default") / "store"))
        patch.setenv("TTCHOP_KERNEL_DIR", str(kernels))
        yield
