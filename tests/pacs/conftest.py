import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from keras_nodules import pacs
from keras_nodules.pacs.inbox import Inbox
from keras_nodules.pacs.outbox import Outbox
from keras_nodules.pacs.queue import Queue
from keras_nodules.store import open_store
from tests.pacs.peers import OUTER_NAMESPACE_VARIABLE, Archive, Orthanc, require_executable


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Reruns a test that uses Orthanc in a new network namespace, because Orthanc listens on every interface."""
    if "orthanc" not in pyfuncitem.fixturenames or OUTER_NAMESPACE_VARIABLE in os.environ:
        return None
    require_executable("Orthanc", "orthanc")
    enter_namespace = [require_executable("unshare", "util-linux"), "--map-root-user", "--net"]
    enter_namespace += ["sh", "-c", '"$0" link set lo up && exec "$@"', require_executable("ip", "iproute2")]
    if subprocess.run([*enter_namespace, "true"], check=False).returncode:
        pytest.skip("needs permission to create a network namespace")
    arguments = [f"{pyfuncitem.path}::{pyfuncitem.name}", f"--basetemp={pyfuncitem.funcargs['tmp_path'] / 'inner'}"]
    result = subprocess.run(
        [*enter_namespace, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments],
        env=os.environ | {OUTER_NAMESPACE_VARIABLE: str(Path("/proc/self/ns/net").readlink())},
        cwd=pyfuncitem.config.rootpath,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0 and "1 passed" in result.stdout, result.stdout + result.stderr
    return True


@pytest.fixture(scope="session")
def noise():
    """Twelve small slices, which read as a scan."""
    return sitk.GetImageFromArray(np.random.default_rng(0).integers(-1000, 400, (12, 20, 24), np.int16))


@pytest.fixture
def output(tmp_path):
    return tmp_path / "room"


@pytest.fixture
def store(output):
    store = open_store(output)
    (output / ".pacs").mkdir()
    with store.keep_open():
        yield store


@pytest.fixture
def inbox(store):
    inbox = Inbox(store)
    inbox.prepare_directories()
    return inbox


@pytest.fixture
def outbox(store):
    outbox = Outbox(store)
    outbox.prepare_directory()
    return outbox


@pytest.fixture
def queue(store):
    return Queue(store, series_timeout_s=0)


@pytest.fixture
def run_dcmtk():
    """Runs one of dcmtk's programs against a port on loopback. pynetdicom installs scripts of the same names."""

    def run_program(program, port, *files, options=(), called=pacs.AE_TITLE):
        command = [require_executable(program, "dcmtk"), *options, "-aec", called, "127.0.0.1", str(port), *files]
        return subprocess.run(command, capture_output=True, text=True, env={"TCP_NODELAY": "1"}, check=False)

    return run_program


@pytest.fixture
def archive(find_free_ports):
    archive = Archive(*find_free_ports(1))
    yield archive
    archive.stop()


@pytest.fixture
def orthanc(tmp_path, find_free_ports):
    orthanc = Orthanc(tmp_path / "orthanc", find_free_ports(2))
    yield orthanc
    orthanc.stop()
