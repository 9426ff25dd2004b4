"""Keeps every Ray that the tests start on this machine, and shares one among them."""

import os
import tempfile
from pathlib import Path

import pytest

# Ray reads these when it is imported. Without the bootstrap file, a head asks cloud metadata
# addresses where it runs.
_home = tempfile.TemporaryDirectory(prefix="ordinal-home-", ignore_cleanup_errors=True)
Path(_home.name, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
_modules = tempfile.TemporaryDirectory(prefix="ordinal-modules-", ignore_cleanup_errors=True)
os.environ.update(
    HOME=_home.name,
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RLLIB_TEST_NO_JAX_IMPORT="1",
    GLOO_SOCKET_IFNAME="lo",
    AWS_EC2_METADATA_DISABLED="true",
    SDL_VIDEODRIVER="dummy",
    SDL_AUDIODRIVER="dummy",
    PYTHONPATH=os.pathsep.join(
        filter(None, [str(Path(__file__).parent), _modules.name, os.environ.get("PYTHONPATH")])
    ),
)


@pytest.fixture
def importable(monkeypatch):
    """Works in a folder whose modules the shared Ray's workers can import too."""
    monkeypatch.chdir(_modules.name)
    monkeypatch.syspath_prepend(_modules.name)


@pytest.fixture
def cluster():
    """A running Ray with four logical CPUs, kept for the next test that asks."""
    import ray

    import rllib_ordinal

    if not ray.is_initialized():
        ray.init(address="local", num_cpus=4, include_dashboard=False, log_to_driver=False)
        rllib_ordinal.register()
