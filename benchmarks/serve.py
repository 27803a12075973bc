"""Times `keras-nodules serve` on copies of one DICOM series, each sent by C-STORE as another patient's study.

    python benchmarks/serve.py DICOM_DIRECTORY [--studies=50]

It prints the latency from a series' idle timeout to its findings. It then prints the page latency and the memory of the
service's processes, while the studies are received and while they are processed. The copies need disk space in TMPDIR.
"""

import argparse
import contextlib
import html
import http.client
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import pydicom
import pynetdicom
from pydicom import uid

from keras_nodules import ct, pacs
from keras_nodules.store import Store

RUN_COUNT = 5
IDLE_TIMEOUT_S = 2


def send_series(files: list[Path], port: int, series_uid: str) -> float:
    """Sends `files` as the series `series_uid`, and returns the time of the last C-STORE response."""
    entity, first_dataset = pynetdicom.AE(), pydicom.dcmread(files[0])
    entity.add_requested_context(first_dataset.SOPClassUID, first_dataset.file_meta.TransferSyntaxUID)
    association = entity.associate("127.0.0.1", port, ae_title=pacs.AE_TITLE)
    for number, dataset in enumerate(map(pydicom.dcmread, files), 1):
        dataset.PatientID, dataset.StudyInstanceUID = series_uid, f"{series_uid}.0"
        dataset.SeriesInstanceUID, dataset.SOPInstanceUID = series_uid, f"{series_uid}.{number}"
        if association.send_c_store(dataset).get("Status") != 0:
            raise RuntimeError(f"C-STORE of instance {number} of series {series_uid} was rejected")
    response_time = time.time()
    association.release()
    return response_time


@contextlib.contextmanager
def run_service(output: Path, idle_timeout_s: float) -> Iterator[tuple[psutil.Process, int, int]]:
    """Yields the process, its web port and its DICOM port, once the models are loaded."""
    flags = [f"--output={output}", "--port=0", "--dicom_port=0", f"--quiet={idle_timeout_s}"]
    command = [sys.executable, "-m", "keras_nodules.tools.serve", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            lines = "".join(line for _, line in zip(range(3), process.stdout or (), strict=False))
            web_port, dicom_port = map(int, re.findall(r"127\.0\.0\.1:(\d+)", lines))
            yield psutil.Process(process.pid), web_port, dicom_port
        finally:
            process.terminate()


def fetch_page(port: int, path: str) -> tuple[float, str]:
    start = time.monotonic()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        text = response.read().decode()
    if response.status != 200:
        raise RuntimeError(f"GET {path} must return status 200; received {response.status}")
    return time.monotonic() - start, text


def watch_service(name: str, process: psutil.Process, port: int, is_finished: Callable[[], bool]) -> None:
    scan = html.unescape(re.findall(r'href="(/scans?/[^"]+)"', fetch_page(port, "/")[1])[0])
    pages: dict[str, list[float]] = {"/": [], scan: []}
    memory, start = [], time.monotonic()
    while not is_finished():
        for path, times in pages.items():
            times.append(fetch_page(port, path)[0])
        memory.append(sum(member.memory_info().rss for member in [process, *process.children()]) / 2**20)
        time.sleep(0.5)
    print(f"{name}, {time.monotonic() - start:.0f} s")
    for page, times in zip(["worklist", "a scan's page"], pages.values(), strict=True):
        print(f"  {page:<16}median {statistics.median(times):.3f} s, longest {max(times):.3f} s")
    fifths = [memory[part * len(memory) // 5 : (part + 1) * len(memory) // 5] for part in range(5)]
    print("  peak MiB in each fifth of that time:", *(f"{max(part):.0f}" for part in fifths if part))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", metavar="DICOM_DIRECTORY")
    parser.add_argument("--studies", type=int, default=50)
    options = parser.parse_args()
    files = ct.find(options.directory)[0][0].list_files()
    with tempfile.TemporaryDirectory() as temporary_directory, ProcessPoolExecutor(1) as sender:
        output = Path(temporary_directory)
        store = Store(output)
        with run_service(output, IDLE_TIMEOUT_S) as (_, _, port):
            delays = []
            for _ in range(RUN_COUNT):
                series_uid = uid.generate_uid(None)
                timeout_time = send_series(files, port, series_uid) + IDLE_TIMEOUT_S
                while not store.get_scan(series_uid):
                    time.sleep(0.02)
                delays.append(time.time() - timeout_time)
                time.sleep(1)
            print(f"from idle timeout to findings, {len(files)} slices:", *(f"{delay:.2f}" for delay in delays), "s")
        with run_service(output, 3600) as (process, web_port, port):  # No series times out, so all studies queue up.
            studies = [uid.generate_uid(None) for _ in range(options.studies)]
            futures = [sender.submit(send_series, files, port, series_uid) for series_uid in studies]
            watch_service(f"receiving {len(studies)} studies", process, web_port, futures[-1].done)
            for future in futures:
                future.result()
        with run_service(output, IDLE_TIMEOUT_S) as (process, web_port, _):
            watch_service("processing them", process, web_port, lambda: bool(store.get_scan(studies[-1])))


if __name__ == "__main__":
    main()
