import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk

from keras_nodules import cli, ct, tables, zoo


def test_scan_distinguishes_clean_failed_and_positive_scans(study, tmp_path, run_command):
    scans = shutil.copytree(study / "subset0", tmp_path / "Jane Doe")
    sitk.WriteImage(ct.phantom(size_mm=(128, 96, 96), nodules=[])[0], scans / "=clean.nii.gz")
    (scans / "cut.nii.gz").write_bytes((scans / "=clean.nii.gz").read_bytes()[:5000])
    status, stdout, stderr = run_command("scan", scans, f"--output={tmp_path}", "--threshold=0.8")
    assert (status, stderr.count("\n"), "cut.nii.gz" in stderr) == (1, 1, True)
    assert "=clean: no nodule of 3-30 mm" in stdout and "cut" not in stdout

    outcomes = pd.read_csv(tmp_path / "scans.csv", index_col="seriesuid")
    assert outcomes["status"].to_dict() == {"1.2.0": "ok", "'=clean": "ok", "cut": "failed"}
    assert outcomes["findings"].isna().to_dict() == {"1.2.0": False, "'=clean": False, "cut": True}
    assert "Jane" not in (tmp_path / "scans.csv").read_text()
    findings, candidates = (tables.read_predictions(tmp_path / f"{name}.csv") for name in ("findings", "candidates"))
    assert list(findings)[:6] == ["seriesuid", *tables.POSITION, "probability", "diameter_mm"]
    assert len(findings) == outcomes["findings"].sum() == (candidates["probability"] >= 0.8).sum() > 0
    assert candidates["seriesuid"].value_counts().max() <= 100


def test_scan_outputs_contain_no_directory_name(tmp_path, run_command):
    for name, files in {"Jane Doe": ["Jane.pdf", "b.txt"], "Jane Roe": ["IM1.dcm"], "Jane Poe": []}.items():
        (tmp_path / name).mkdir()
        for file in files:
            (tmp_path / name / file).write_text("nothing")
    status, _, stderr = run_command("scan", *tmp_path.iterdir(), tmp_path / "Jane Gone", f"--output={tmp_path / 'out'}")
    assert (status, stderr.count("Jane")) == (1, 4)
    assert pd.read_csv(tmp_path / "out" / "scans.csv")["status"].tolist() == ["failed"] * 4
    assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file() and b"Jane" in path.read_bytes()]


def test_scan_outputs_contain_no_file_name_of_a_damaged_series(study, dicom, tmp_path, run_command):
    slices = dicom.build_slices(sitk.ReadImage(study / "subset0" / "1.2.0.mhd"))
    for name, byte_count in {"header": 600, "pixels": -20}.items():
        for dataset in slices:
            dataset.SeriesInstanceUID = f"1.2.{len(name)}.{abs(byte_count)}"
        path = dicom.write_series(tmp_path / "scans" / name, slices)[-1]
        path.with_name("Jane [Doe].dcm").write_bytes(path.read_bytes()[:byte_count])
        path.unlink()
    status, _, stderr = run_command("scan", *(tmp_path / "scans").iterdir(), f"--output={tmp_path / 'out'}")
    assert (status, stderr.count("Jane [Doe].dcm")) == (1, 2)
    assert pd.read_csv(tmp_path / "out" / "scans.csv")["reason"].str.contains("truncated").sum() == 2
    assert not [
        path for path in (tmp_path / "out").rglob("*") if path.is_file() and re.search(b"Jane|Doe", path.read_bytes())
    ]


def test_scan_findings_are_independent_of_format_and_orientation(study, dicom, tmp_path, run_command):
    image, scans = sitk.ReadImage(study / "subset0" / "1.2.0.mhd"), tmp_path / "Müller scans"
    dicom.write_series(tmp_path / "series", dicom.build_slices(sitk.DICOMOrient(image, "RAI")))
    shutil.make_archive(scans / "archive", "zip", tmp_path / "series")
    for name, orientation in {"a.b.nii.gz": "RAS", "coronal.nrrd": "LIP", "sagittal.mha": "PIR"}.items():
        sitk.WriteImage(sitk.DICOMOrient(image, orientation), scans / name)
    assert run_command("scan", scans, f"--output={tmp_path}")[0] == 0
    findings = pd.read_csv(tmp_path / "findings.csv").groupby("seriesuid")
    first, *others = (rows.drop(columns=["seriesuid", "image"]).reset_index(drop=True) for _, rows in findings)
    assert (len(others), len(first) >= 2) == (3, True)
    for other in others:
        pd.testing.assert_frame_equal(other, first, atol=2e-3)


def test_evaluate_reads_the_outputs_of_scan(study, tmp_path, run_command):
    assert run_command("scan", study, f"--output={tmp_path}", "--reducer=none")[0] == 0
    flags = {"predictions": tmp_path / "candidates.csv", "seriesuids": tmp_path / "scans.csv", "output": tmp_path}
    assert (
        run_command(
            "evaluate", f"--annotations={study / 'annotations.csv'}", *(f"--{k}={v}" for k, v in flags.items())
        )[0]
        == 0
    )
    assert pd.read_json(tmp_path / "metrics.json", typ="series")["cpm"] > 0.8


def test_scan_requires_nolung_mask_for_a_crop(study, tmp_path, run_command):
    sitk.WriteImage(sitk.ReadImage(study / "subset0" / "1.2.0.mhd")[21:53, 34:66, 37:69], tmp_path / "crop.nrrd")
    status, _, stderr = run_command("scan", tmp_path / "crop.nrrd", f"--output={tmp_path}")
    assert (status, "no lungs" in stderr) == (1, True)
    assert run_command("scan", tmp_path / "crop.nrrd", f"--output={tmp_path}", "--nolung_mask")[0] == 0
    best = tables.read_predictions(tmp_path / "candidates.csv")[tables.POSITION].to_numpy()[0]
    np.testing.assert_allclose(best, (-27, 2, 5), atol=2)


def test_score_preserves_the_rows_and_their_order(study, tmp_path, run_command):
    candidates = pd.read_csv(study / "candidates.csv").sample(frac=1, random_state=0).assign(note="007")
    candidates.to_csv(tmp_path / "in.csv", index=False)
    flags = ["--model=mp_acnn2", f"--candidates={tmp_path / 'in.csv'}", f"--output={tmp_path / 'out.csv'}"]
    assert run_command("score", study, *flags)[0] == 0
    scored = pd.read_csv(tmp_path / "out.csv", dtype={"note": str})
    pd.testing.assert_frame_equal(scored.drop(columns="probability"), candidates.reset_index(drop=True))
    nodules, others = (scored.loc[scored["class"] == label, "probability"] for label in (1, 0))
    assert nodules.min() > others.quantile(0.9)

    status, _, stderr = run_command("score", study / "subset0", *flags)
    assert (status, "in.csv, line" in stderr) == (1, True)
    expected_bytes = (tmp_path / "out.csv").read_bytes()
    assert run_command("score", study, "--model=mp_acnn3", *flags[1:])[0] == 2
    assert run_command("score", study, *flags[:2], f"--output={tmp_path / 'in.csv'}", "--overwrite")[0] == 2
    candidates[candidates["seriesuid"] == "1.2.0"].to_csv(tmp_path / "in.csv", index=False)
    assert run_command("score", study, *flags)[0] == 2
    candidates.assign(coordX=candidates["coordX"] + 256).to_csv(tmp_path / "in.csv", index=False)
    status, _, stderr = run_command("score", study, *flags)
    assert (status, "RAS" in stderr, (tmp_path / "out.csv").read_bytes()) == (1, True, expected_bytes)


@pytest.mark.slow
def test_demo_detects_its_nodules_without_tensorflow_logs(tmp_path):
    process = subprocess.run(
        [sys.executable, "-m", "keras_nodules.tools.demo"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (process.returncode, process.stderr, "not a patient" in process.stdout) == (0, "", True)
    findings = tables.read_predictions(tmp_path / "keras-nodules-demo" / "findings.csv")[tables.POSITION].to_numpy()
    assert np.linalg.norm(findings[:, None] - ct.phantom()[1][:, :3], axis=-1).min(axis=0).max() < 2


def test_zoo_lists_every_model(run_command):
    status, stdout, _ = run_command("zoo")
    assert (status, [line.split()[0] for line in stdout.splitlines()[1:-3]]) == (0, zoo.names())


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "scna x",
        "scan --output=out",
        "scan x",
        "scan x --output=out --threshold=2",
        "scan x --output=out --detector=mp_acnn2",
        "score x --model=nodule_net --candidates=c --output=o",
        "train --model=resnet --data=d --output=o",
        "train --model=mp_acnn2 --data=d --output=o --model_args=width",
        "zoo --verbose",
        "zoo --import=no_such_module",
        "scan x --output=out --guideline=mine",
        "scan x --output=a --output=b",
        "scan x --output a --output b",
        "scan x --output=out --lung_mask --nolung_mask",
        "prepare x --annotations=a --candidates=b --candidates=c --output=o",
        "scan x --output=memory://bucket/out",
    ],
)
def test_usage_error_prints_one_line_and_exits_with_2(arguments, run_command):
    status, stdout, stderr = run_command(*arguments.split())
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)


def test_command_line_overrides_a_flag_file_and_logs_it(tmp_path, run_command):
    (tmp_path / "flags").write_text(f"--output={tmp_path / 'a'}\n")
    _, _, stderr = run_command("scan", "gone", f"--flagfile={tmp_path / 'flags'}", f"--output={tmp_path / 'b'}")
    assert ("also in a flag file" in stderr, (tmp_path / "b" / "scans.csv").exists()) == (True, True)


def test_command_continues_after_a_broken_pipe(tmp_path):
    (tmp_path / "verbose_tool.py").write_text(
        "from absl import flags\nfrom keras_nodules import cli\nFLAGS = flags.FlagValues()\n"
        "def main(_):\n    for _ in range(999):\n        print('x' * 999)\n        cli.print_error('y')\n    return 7\n"
        "cli.run_script()\n"
    )
    with subprocess.Popen(
        [sys.executable, tmp_path / "verbose_tool.py"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        process.stdout.close()
        assert process.wait(120) == 7


def test_help_zoo_and_a_missing_scan_do_not_import_tensorflow(tmp_path):
    command_lines = [
        ["--help"],
        ["zoo"],
        *([name, "--help"] for name in cli.COMMANDS),
        ["scan", "gone", "--output=out"],
    ]
    program = "import sys; from keras_nodules import cli; "
    program += f"print(*map(cli.main, {command_lines}), 'tensorflow' in sys.modules)"
    process = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert process.stdout.splitlines()[-1] == "0 " * (len(command_lines) - 1) + "1 False"
    assert "--[no]lung_mask" in process.stdout


def test_conftest_does_not_import_tensorflow():
    conftest_path = Path(__file__).parents[1] / "conftest.py"
    program = "import runpy, sys; runpy.run_path(sys.argv[1]); print('tensorflow' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program, conftest_path], text=True) == "False\n"
