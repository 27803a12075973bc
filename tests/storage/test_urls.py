"""Shards and runs on an S3 server on loopback. No test opens gs://, whose client queries a metadata server."""

import os
import time

import numpy as np
import pytest

from keras_nodules import storage, zoo
from keras_nodules.errors import InputError, UsageError
from keras_nodules.storage import lease

TINY_MODEL_FLAGS = ["--model=baseline_cnn", '--model_args={"width": 0.1}', "--batch_size=4", "--detector=none"]


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    s3fs = pytest.importorskip("s3fs", reason="needs the io extra")
    server = pytest.importorskip("moto.server", reason="needs the test extra").ThreadedMotoServer("127.0.0.1", 0, False)
    server.start()
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    settings = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "dummy")
    settings |= dict.fromkeys(["S3_ENDPOINT", "AWS_ENDPOINT_URL"], endpoint)
    for name, value in (settings | {"AWS_EC2_METADATA_DISABLED": "true", "NO_PROXY": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    name = f"bucket-{server.get_host_and_port()[1]}"
    s3fs.S3FileSystem(endpoint_url=endpoint).mkdir(name)
    yield f"s3://{name}"
    server.stop()


@pytest.mark.slow
def test_prepare_and_train_support_s3_urls(study, bucket, run_command, tmp_path):
    prepare = ["prepare", study, f"--annotations={study / 'annotations.csv'}", f"--output={bucket}/shards"]
    assert run_command(*prepare)[0] == 0
    assert "3 of 3 scans were done before" in run_command(*prepare)[2]
    train = ["train", *TINY_MODEL_FLAGS, f"--data={bucket}/shards", f"--output={bucket}/run"]
    assert run_command(*train, "--steps=2")[0] == 0
    status, _, log = run_command(*train, "--steps=3")
    assert (status, "resuming at step 2" in log) == (0, True)
    assert np.isfinite(zoo.load(f"{bucket}/run")(np.zeros((1, 48, 48, 48, 1)))).all()
    assert list(storage.resolve_path(f"{bucket}/run/logs").glob("events*"))
    assert not list(tmp_path.iterdir())


def test_acquire_output_excludes_a_second_run_until_the_lease_ends(bucket, monkeypatch):
    def assert_locked():
        with pytest.raises(storage.OutputLockedError), storage.acquire_output(f"{bucket}/run", "train", ["a"]):
            pass

    metadata_directory = storage.resolve_path(f"{bucket}/run") / storage.METADATA_DIRECTORY
    (metadata_directory / "train.lock.7").write_text(str(time.time() - 1))  # Of a killed run.
    with storage.acquire_output(f"{bucket}/run", "train", ["a"]):
        assert_locked()
        with monkeypatch.context() as patch:  # A run that listed the leases before this one created its own.
            patch.setattr(type(metadata_directory), "glob", lambda *_: [metadata_directory / "train.lock.7"])
            assert_locked()
    assert [path.name for path in metadata_directory.iterdir()] == ["train.json"]


def test_acquire_lease_renews_its_expiry(monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.06)
    url, deadline = storage.resolve_path("memory://leases/run"), time.monotonic() + 60
    with lease.acquire_lease(url):
        first_expiry = float(url.with_suffix(".1").read_text())
        while float(url.fs.cat_file(f"{url.path}.1") or 0) <= first_expiry:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_write_bytes_error_names_missing_bucket(bucket):
    with pytest.raises(OSError, match="cannot be written") as error_info:
        storage.write_bytes(f"{bucket}-gone/file", b"x")
    assert error_info.value.filename == f"{bucket}-gone/file"


def test_resolve_path_reports_unreachable_store(monkeypatch):
    def raise_credentials_error(*_, **__):
        raise RuntimeError("no credentials")

    monkeypatch.setattr(type(storage.resolve_path("memory://open")), "exists", raise_credentials_error)
    with pytest.raises(InputError, match=r"memory://closed/shards: the store cannot be reached \[no credentials"):
        storage.resolve_path("memory://closed/shards")


def test_resolve_path_names_missing_io_extra(monkeypatch):
    def raise_import_error(*_, **__):
        raise ImportError("no client")

    monkeypatch.setattr("upath.UPath", raise_import_error)
    with pytest.raises(UsageError, match="io extra"):
        storage.resolve_path("memory://bucket/shards")
