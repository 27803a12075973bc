"""Times the results database with few and with many stored scans.

    python benchmarks/results.py [--scan_count=20000] [--directory=DIR]

Each scan has identifiers, three findings with masks and 97 further candidates. One is stored and exported, and its rows
are copied in SQL to reach the count. Each step runs in a new process. It needs about 100 kB of disk per scan.
"""

import argparse
import dataclasses
import itertools
import multiprocessing
import resource
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from reports import build_synthetic_findings

from keras_nodules import cad, ct, pacs, report
from keras_nodules.report import html_writer
from keras_nodules.store import ScanMetadata, Store, get_scan_key, open_store

TEMPLATE_ID = "1.3.6.1.4.1.14519.5.2.1.6279.6001.179049373636438705059720603192"
IDENTIFIERS = {"patient_id": "P0000000", "accession_number": "A0000000", "study_date": "2026-03-01"}


def build_result() -> tuple[cad.Findings, dict]:
    """Returns synthetic findings, and the images of their page."""
    scan = ct.read(ct.phantom()[0])
    findings = build_synthetic_findings(scan)
    others = [cad.Finding(finding.position_mm, 4.0, 0.1) for finding in findings[3:]]
    candidates = (*findings[:3], *others, *findings.other_candidates)
    findings = dataclasses.replace(findings, scan_id=TEMPLATE_ID, candidates=candidates)
    return findings, html_writer.build_scan_images(findings, scan)


def populate_store(directory: Path, scan_count: int) -> None:
    """Creates a results directory with `scan_count` copies of one result."""
    report.write_cohort([report.Outcome.from_findings(build_result()[0], IDENTIFIERS)], directory)
    copy_statements = [
        """INSERT INTO scans (position, id, key, study, status, reason, identifiers, metadata, is_primary, revision)
        SELECT :position, :id, :key, :key, status, reason, identifiers, metadata, 1, revision
        FROM scans WHERE position = 1""",
        """INSERT INTO results SELECT :id, :position, geometry_hash, settings, replace(findings, :template, :id), cache
        FROM results WHERE scan_id = :template""",
        """INSERT INTO fragments
        SELECT :position, revision, replace(content, :template, :id), replace(entry, :template, :id)
        FROM fragments WHERE position = 1""",
    ]
    with Store(directory).transaction() as connection:
        worklist_row = dict(connection.execute("SELECT * FROM worklist").fetchone())
        for position in range(2, scan_count + 1):
            scan_id = f"{TEMPLATE_ID[:-8]}{position:08}"
            values = {"position": position, "id": scan_id, "key": get_scan_key(scan_id), "template": TEMPLATE_ID}
            for statement in copy_statements:
                connection.execute(statement, values)
            row = worklist_row | {"position": position, "malignancy": position * 0.618 % 1}
            cells = [value.replace(TEMPLATE_ID, scan_id) if isinstance(value, str) else value for value in row.values()]
            connection.execute(f"INSERT INTO worklist VALUES ({', '.join('?' * len(cells))})", cells)


def time_call(function: Callable[[], object], repeat: int = 5) -> str:
    """Returns the median CPU and wall-clock seconds of `function` in this thread, as text."""
    samples = []
    for _ in range(repeat):
        cpu_start, wall_start = time.thread_time(), time.perf_counter()
        function()
        samples.append((time.thread_time() - cpu_start, time.perf_counter() - wall_start))
    cpu_s, wall_s = map(statistics.median, zip(*samples, strict=True))
    return f"{cpu_s:.3f} s CPU, {wall_s:.3f} s wall"


def measure_store(directory: Path, scan_count: int) -> dict[str, str]:
    """Returns each measurement on the results in `directory`, by its label."""
    store, numbers = Store(directory), itertools.count()
    findings, images = build_result()

    def save_result() -> None:
        scan_id = f"new {next(numbers)}"
        metadata = ScanMetadata(header_patient=scan_id, header_study=scan_id, header_date="2026-03-01")
        store.save_result(
            dataclasses.replace(findings, scan_id=scan_id), identifiers=IDENTIFIERS, metadata=metadata, images=images
        )

    def query_page(**options: object) -> None:
        store.list_worklist(**options)  # type: ignore[arg-type]
        store.count_priorities(search=options.get("search", ""))

    measurements = {
        "open the database": time_call(lambda: open_store(directory)),
        "store a result": time_call(save_result),
        "first worklist page": time_call(query_page),
        "last worklist page": time_call(lambda: query_page(offset=scan_count - 10)),
        "worklist search": time_call(lambda: query_page(search="new 1")),
    }
    # An export reads from such a snapshot, which must not block a writer.
    with store.transaction(read_only=True) as connection:
        connection.execute("SELECT * FROM fragments").fetchone()
        label = "store a result during a read"
        writer = threading.Thread(target=lambda: measurements.update({label: time_call(save_result)}))
        writer.start()
        writer.join()
    return measurements


def measure_export(directory: Path) -> dict[str, str]:
    """Returns the time and the peak memory of an export of all tables in `directory`."""
    duration = time_call(lambda: report.export_tables(Store(directory)), repeat=1)
    return {"export all tables": f"{duration}, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB"}


def measure_service(directory: Path) -> dict[str, str]:
    """Returns the CPU time until the service is ready on `directory`, and the memory of its child processes then."""
    existing_processes = set(psutil.Process().children(recursive=True))
    start_s = time.process_time()
    with pacs.Service(pacs.Settings(output=directory, port=0, overwrite=True)) as service:
        service.wait_until_ready()
        processes = set(psutil.Process().children(recursive=True)) - existing_processes
        cpu_s = time.process_time() - start_s + sum(sum(process.cpu_times()[:2]) for process in processes)
        memory_mb = sum(process.memory_info().rss for process in processes) / 2**20
    return {"service ready": f"{cpu_s:.1f} s CPU, {memory_mb:.0f} MB"}


def main() -> None:
    """Prints the measurements for 20 scans and for `--scan_count`."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scan_count", type=int, default=20_000)
    parser.add_argument("--directory", help="the parent of the temporary results directories")
    arguments = parser.parse_args()
    for scan_count in (20, arguments.scan_count):
        with (
            tempfile.TemporaryDirectory(dir=arguments.directory) as directory,
            multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
        ):
            pool.apply(populate_store, (Path(directory), scan_count))
            measurements = pool.apply(measure_store, (Path(directory), scan_count))
            measurements |= pool.apply(measure_export, (Path(directory),))
            pool.terminate()
            measure_service(Path(directory))  # The first start fills the graph cache.
            measurements |= measure_service(Path(directory))
        print(f"{scan_count:,} scans", *(f"  {label}: {text}" for label, text in measurements.items()), sep="\n")


if __name__ == "__main__":
    main()
