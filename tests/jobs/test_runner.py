import dataclasses
import itertools
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk

from keras_nodules import jobs
from keras_nodules.errors import InputError
from keras_nodules.jobs import executors
from keras_nodules.tables import scan_inputs


@dataclasses.dataclass(frozen=True)
class MaxVoxelJob(jobs.Job):
    offset: int = 0

    def get_settings(self, item):
        return self.offset

    def __call__(self, item, scan):
        return int(scan.voxels.max()) + self.offset


def write_scan(path, value):
    voxels = np.full((4, 4, 4), -900, np.int16)
    voxels[1, 1, 1] = value
    sitk.WriteImage(sitk.GetImageFromArray(voxels), path)


@pytest.fixture
def scans(tmp_path):
    for index in range(4):
        write_scan(tmp_path / f"{index}.mhd", index)
    return scan_inputs.discover_scans([tmp_path])[0]


@pytest.mark.parametrize("worker_count", [1, 3])
def test_reader_crash_fails_only_its_scan(scans, tmp_path, worker_count):
    class CrashingInput(scan_inputs.ScanInput):
        def read_scan(self):
            os.kill(os.getpid(), signal.SIGKILL)

    scans[1] = CrashingInput(scans[1].id, scans[1].source)
    (tmp_path / "2.raw").write_bytes(b"short")
    results = list(
        itertools.chain(
            *jobs.run_resumable_job(MaxVoxelJob(), scans, tmp_path / ".done", name="", worker_count=worker_count)
        )
    )
    assert [result.value for result in results] == [0, None, None, 3]
    assert ("1.mhd: the reader crashed" in str(results[1].error), "truncated" in results[2].error.cause) == (True, True)


@pytest.mark.slow
def test_reader_processes_exit_when_the_parent_is_killed(scans, tmp_path):
    program = f"""
import time
from keras_nodules.jobs import executors
from keras_nodules.tables import scan_inputs
reader = executors._ReaderProcess()
reader.submit_scan(scan_inputs.discover_scans([{str(tmp_path)!r}])[0][0])
print(reader.wait_for_scan().result().id, flush=True)
time.sleep(300)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        first_line = parent.stdout.readline()
        parent.kill()
        # The pipe reaches EOF only when every process that inherited it has exited.
        assert (first_line, parent.communicate(timeout=60)[0]) == (b"0\n", b"")


def test_run_resumable_job_skips_only_scans_with_unchanged_settings_and_files(scans, tmp_path):
    def run_job(job, max_count=None):
        cached_results, new_results = jobs.run_resumable_job(job, scans, tmp_path / ".done", name="")
        return [
            [result.value for result in results]
            for results in (cached_results, itertools.islice(new_results, max_count))
        ]

    assert run_job(MaxVoxelJob(), max_count=3) == [[], [0, 1, 2]]
    write_scan(tmp_path / "new.mhd", 50)
    (tmp_path / "new.raw").replace(tmp_path / "1.raw")
    assert run_job(MaxVoxelJob()) == [[0, 2], [50, 3]]
    assert run_job(MaxVoxelJob(100), max_count=1) == [[], [100]]


def test_run_on_cluster_reports_an_unreachable_scheduler(scans, tmp_path, monkeypatch, find_free_ports):
    monkeypatch.setattr(executors, "_CONNECT_TIMEOUT_SECONDS", 0.2)
    with pytest.raises(InputError, match="no Dask scheduler"):
        list(
            jobs.run_resumable_job(
                MaxVoxelJob(), scans, tmp_path, name="", scheduler=f"tcp://127.0.0.1:{find_free_ports(1)[0]}"
            )[1]
        )


@pytest.mark.slow
def test_cluster_output_equals_local_output_after_a_worker_is_killed(study, tmp_path, run_command, find_free_ports):
    rows = [(f"scan{index}", study / f"subset{index % 3}" / f"1.2.{index % 3}.mhd") for index in range(8)]
    pd.DataFrame(rows, columns=["seriesuid", "path"]).to_csv(tmp_path / "all.csv", index=False)
    scan_command = ["scan", tmp_path / "all.csv", "--reducer=none", "--malignancy=none"]
    (port,) = find_free_ports(1)
    address = f"tcp://127.0.0.1:{port}"

    def start_process(module, *arguments):
        redirections = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return subprocess.Popen([sys.executable, "-m", module, *map(str, arguments)], **redirections)

    loopback = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
    processes = [start_process("distributed.cli.dask_scheduler", f"--port={port}", *loopback)]
    try:
        for _ in range(2):
            processes.append(
                start_process("distributed.cli.dask_worker", address, "--nthreads=1", "--no-nanny", *loopback)
            )
        client = start_process(
            "keras_nodules.tools.scan", *scan_command[1:], f"--scheduler={address}", f"--output={tmp_path / 'cluster'}"
        )
        processes.append(client)
        deadline = time.monotonic() + 300
        while (
            not list(tmp_path.glob("cluster/reports/*.html")) and client.poll() is None and time.monotonic() < deadline
        ):
            time.sleep(0.02)
        processes[1].kill()
        assert len(list(tmp_path.glob("cluster/reports/*.html"))) < len(rows)
        assert client.wait(300) == 0
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert run_command(*scan_command, f"--output={tmp_path / 'local'}")[0] == 0
    for name in ("findings.csv", "candidates.csv", "scans.csv"):
        pd.testing.assert_frame_equal(
            *(pd.read_csv(tmp_path / executor / name) for executor in ("cluster", "local")), atol=1e-4
        )
