"""Times the product beside its peers, and prints how many times faster it is.

    python benchmarks/speed.py [SCAN ...] [--luna16=DIRECTORY] [--cohort=SCANS ...] [--only=NAME,...]

A scan is an image file or the directory of one DICOM series. Without any, a small and a large phantom are generated.
It needs the bench extra and Linux. Each measurement has a process of its own.
"""

import argparse
import importlib
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import SimpleITK as sitk
import timing

from keras_nodules import ct, report, zoo
from keras_nodules.zoo import runtime

_SCAN_COUNT = 8
_WORKLOAD_MODULES = ("product_workloads", "peer_workloads")


def _call_workload(module: str, function: str, *arguments: Any) -> Any:
    runtime.start_tensorflow()  # MONAI imports it too, without silencing its log.
    return getattr(importlib.import_module(module), function)(*arguments)


def call_in_subprocess(name: str, *arguments: Any) -> Any:
    """Calls `module.function` in a new process, so that TensorFlow's and PyTorch's thread pools do not compete."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_call_workload, *name.split("."), *arguments).result()


def print_timing(label: str, product_s: float, peer: str = "", peer_s: float = 0) -> None:
    print(
        f"{label:<52}{product_s:8.3f} s" + f"{peer_s:10.3f} s{peer_s / product_s:8.1f}x  {peer}" * bool(peer),
        flush=True,
    )


def benchmark_analyze(scan: str, work_directory: Path) -> None:
    product_s, gigabytes = call_in_subprocess("product_workloads.time_analyze", scan)
    print_timing(
        f"analyze, models loaded ({gigabytes:.2f} GB)",
        product_s,
        "MONAI's RetinaNet",
        call_in_subprocess("peer_workloads.time_retinanet", scan),
    )
    print_timing(
        "", product_s, "SimpleITK reading and resampling", call_in_subprocess("peer_workloads.time_itk_reading", scan)
    )


def benchmark_cascades(scan: str, work_directory: Path) -> None:
    for stages in [{"detector": "cmixnet_detector"}, {"detector": "mrpn", "reducer": "3ddcnn", "malignancy": "3ddcnn"}]:
        print_timing(
            f"analyze with {', '.join(stages.values())}",
            call_in_subprocess("product_workloads.time_cascade", scan, stages),
        )


def benchmark_scan_command(scan: str, work_directory: Path) -> None:
    def run_scan(*directories_to_remove: str) -> None:
        for name in directories_to_remove:
            shutil.rmtree(work_directory / name, ignore_errors=True)
        timing.run_python("-m", "keras_nodules.tools.scan", scan, f"--output={work_directory / 'out'}")

    with mock.patch.dict(os.environ, KERAS_HOME=str(work_directory / "cache")):
        peer = (
            "importing TensorFlow and Keras",
            timing.time_call(lambda: timing.run_python("-c", "import tensorflow, keras")),
        )
        print_timing("keras-nodules scan", timing.time_call(lambda: run_scan("out")), *peer)
        print_timing(
            "keras-nodules scan, the first after installing",
            timing.time_call(lambda: run_scan("out", "cache"), 1),
            *peer,
        )


def benchmark_compare(scan: str, work_directory: Path) -> None:
    arguments = ["-m", "keras_nodules.tools.compare", scan, scan, "--days=90", f"--output={work_directory}"]
    print_timing("keras-nodules compare, with itself", timeit.timeit(lambda: timing.run_python(*arguments), number=1))


def benchmark_reports(scan: str, work_directory: Path) -> None:
    subprocess.run([sys.executable, Path(__file__).with_name("reports.py"), scan], check=True)


def benchmark_serve(scan: str, work_directory: Path) -> None:
    if Path(scan).is_dir():  # Only DICOM can be sent.
        subprocess.run([sys.executable, Path(__file__).with_name("serve.py"), scan], check=True)


def benchmark_cohort(scans: list[str], work_directory: Path) -> None:
    arguments = ["-m", "keras_nodules.tools.scan", *scans, f"--output={work_directory}"]
    duration, count = (
        timeit.timeit(lambda: timing.run_python(*arguments), number=1),
        len(report.Results(work_directory).outcomes()),
    )
    print_timing(f"keras-nodules scan, for each of {count} scans", duration / count)


def benchmark_prepare(scan: str, work_directory: Path) -> None:
    product_s, peer_s = (
        call_in_subprocess(f"{module}.time_preparation", scan, _SCAN_COUNT) for module in _WORKLOAD_MODULES
    )
    print_timing(f"prepare, for each of {_SCAN_COUNT} scans", product_s, "MONAI's load, resample and crop", peer_s)


def benchmark_patch_loading(scan: str, work_directory: Path) -> None:
    call_in_subprocess("product_workloads.write_cubes", scan, work_directory)
    product_s = call_in_subprocess("product_workloads.time_patch_loading", work_directory)
    for peer in ("MONAI", "TorchIO"):
        print_timing(
            "32 augmented patches",
            product_s,
            peer,
            call_in_subprocess(f"peer_workloads.time_{peer.lower()}_patch_loading", work_directory),
        )


def benchmark_training_steps(scan: str, work_directory: Path) -> None:
    call_in_subprocess("product_workloads.write_cubes", scan, work_directory)
    for name in ("mp_acnn2", "nodule_net"):
        product_s, peer_s = (
            call_in_subprocess(f"{module}.time_training_step", work_directory, name) for module in _WORKLOAD_MODULES
        )
        print_timing(f"a training step of {name}, with its data", product_s, "PyTorch and MONAI's loader", peer_s)


def benchmark_scoring(scan: str, work_directory: Path) -> None:
    names = list(dict.fromkeys(zoo.names("candidates") + zoo.names("malignancy")))
    for name, (product_s, peer_s, difference) in zip(
        names, call_in_subprocess("product_workloads.time_scoring", scan, names), strict=True
    ):
        print_timing(f"32 patches by {name} (within {difference:.0e})", product_s, "plain Keras", peer_s)


def benchmark_grouped_convolution(scan: str, work_directory: Path) -> None:
    product_s, peer_s = (
        call_in_subprocess("product_workloads.time_cmixnet_step", use_keras_convolution)
        for use_keras_convolution in (False, True)
    )
    print_timing("a training step of cmixnet", product_s, "Keras's grouped convolutions", peer_s)


def benchmark_evaluate(luna16: Path, work_directory: Path) -> None:
    stems = {"predictions": "*submission", "annotations": "annotations", "excluded": "annotations_excluded"}
    flags = [
        f"--{flag}={next(luna16.glob(f'{stem}.csv*'))}" for flag, stem in (stems | {"seriesuids": "seriesuids"}).items()
    ]
    arguments = ["-m", "keras_nodules.tools.evaluate", *flags, f"--output={work_directory}"]
    print_timing("keras-nodules evaluate", timing.time_call(lambda: timing.run_python(*arguments)))


def write_phantoms(directory: Path) -> list[str]:
    """Writes a small phantom and one of 512x512x320 voxels, like a thin-slice chest CT. Returns their paths."""
    small, large = str(directory / "small.nii.gz"), str(directory / "large.nii")
    sitk.WriteImage(ct.phantom(size_mm=(200, 150, 140))[0], small)
    image = ct.phantom(size_mm=(360, 360, 320))[0]
    grid = (sitk.Transform(), sitk.sitkLinear, image.GetOrigin(), (0.7, 0.7, 1))
    sitk.WriteImage(sitk.Resample(image, (512, 512, 320), *grid), large)
    return [small, large]


def main() -> None:
    per_scan_benchmarks = {
        "analyze": benchmark_analyze,
        "cascades": benchmark_cascades,
        "process": benchmark_scan_command,
        "compare": benchmark_compare,
        "prepare": benchmark_prepare,
        "reports": benchmark_reports,
    }
    first_scan_benchmarks = {
        "patches": benchmark_patch_loading,
        "steps": benchmark_training_steps,
        "score": benchmark_scoring,
        "grouped": benchmark_grouped_convolution,
        "serve": benchmark_serve,
    }
    all_benchmarks = per_scan_benchmarks | first_scan_benchmarks
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scans", nargs="*")
    parser.add_argument("--luna16", type=Path, help="LUNA16's tables and a *submission.csv, to time `evaluate` too.")
    parser.add_argument("--cohort", action="append", help="A directory or manifest of scans, to time `scan` on all.")
    parser.add_argument("--only", default=",".join(all_benchmarks), help="A subset of %(default)s.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        for index, scan in enumerate(options.scans or write_phantoms(Path(directory))):
            print(f"{Path(scan).name:<52}{'ours':>10}{'peer':>12}{'ratio':>9}")
            for name, benchmark in (per_scan_benchmarks if index else all_benchmarks).items():
                if name in options.only.split(","):
                    benchmark(scan, Path(tempfile.mkdtemp(dir=directory)))
        if options.cohort:
            benchmark_cohort(options.cohort, Path(directory, "cohort"))
        if options.luna16:
            benchmark_evaluate(options.luna16, Path(directory))


if __name__ == "__main__":
    main()
