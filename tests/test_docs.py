import ast
import json
import re
import sys
from pathlib import Path

import pandas as pd
import pytest
import SimpleITK as sitk

from keras_nodules import tables, zoo
from keras_nodules.zoo import registry

ROOT = Path(__file__).resolve().parents[1]
# By page: a function of the examples' variables, and its expected value. `expressions` has their expression statements.
EXPECTED_RESULTS = {
    "scanning": (lambda probabilities, nodules, **_: int((probabilities > 0.5).sum()) - len(nodules), 0),
    "training": (
        lambda card, expressions, **_: (card.recipe["steps"], "val_auc" in expressions[-1].history),
        (80, True),
    ),
    "models": (
        lambda maps, outputs, **_: ({array.shape[1:] for array in maps.values()}, set(outputs)),
        ({(8, 8, 8)}, {"probability", "classes", "malignancy", "box"}),
    ),
    "reports": (lambda page, outcomes, **_: (page.is_file(), [outcome.status for outcome in outcomes]), (True, ["ok"])),
    "sharing": (lambda probabilities, **_: (probabilities > 0.5).tolist(), [[True]] * 3),
    "python": (lambda findings, **_: min(finding.probability for finding in findings) >= 0.8, True),
    "../README": (lambda findings, expressions, **_: expressions[-1].shape[0] == len(findings) >= 2, True),
    "scans": (lambda patches, sources, **_: (patches.shape, len(sources)), ((6, 48, 48, 48, 1), 3)),
    "anatomy": (lambda inside, sides, diameters, **_: (inside.all(), len(set(sides)), len(diameters)), (True, 2, 0)),
    "lesions": (lambda diameters, reasons, **_: (diameters, reasons), ([], ())),
    "tables": (lambda **_: sorted(pd.read_csv("large.csv")["diameter_mm"]), [9, 10, 12, 12, 12]),
    "evaluation": (lambda expressions, **_: (expressions[0]["cpm"], expressions[2]["auc"]), (1, 1)),
}


def run_example(source, variables):
    """Executes `source` in `variables`, and returns the values of its top-level expression statements."""
    values = []
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Expr):
            values.append(eval(ast.unparse(statement), variables))
        else:
            exec(ast.unparse(statement), variables)
    return values


def build_example_variables(study):
    """Returns the variables that the examples use without defining them."""
    nodules = tables.read_annotations(study / "annotations.csv")
    predictions = nodules.assign(probability=0.9)
    return (
        {"annotations": nodules, "excluded": nodules[:0], "predictions": predictions, "candidates": predictions}
        | {"ids": list(set(nodules["seriesuid"])), "positions_mm": nodules[tables.POSITION].to_numpy()}
        | {"labels": [0, 1], "scores": [0.2, 0.7], "false_alarms": [[0.1, 0.4]]}
    )


@pytest.mark.slow
@pytest.mark.parametrize("page", EXPECTED_RESULTS)
def test_python_examples_compute_the_expected_results(page, study, tmp_path, monkeypatch, request):
    source = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.DOTALL))
    links = {"path/to/dicom": study / "subset0", "path/to/study": study, "annotations.csv": study / "annotations.csv"}
    if '"shards"' in source:  # That fixture imports TensorFlow.
        links["shards"] = request.getfixturevalue("shards")
    (tmp_path / "path" / "to").mkdir(parents=True)
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    monkeypatch.chdir(tmp_path)
    variables = build_example_variables(study)
    expressions = run_example(source, variables)
    get_result, expected = EXPECTED_RESULTS[page]
    assert get_result(expressions=expressions, **variables) == expected


@pytest.mark.slow
def test_fine_tuning_page_trains_and_scans_from_dicom(study, dicom, tmp_path, monkeypatch, run_command):
    monkeypatch.chdir(tmp_path)
    for path in study.glob("*/*.mhd"):
        dicom.write_series(
            Path("scans", path.stem), dicom.build_slices(sitk.ReadImage(path), series=path.stem, PatientID=path.stem)
        )
    Path("new_scans").symlink_to(study / "subset1")
    Path("nodules.csv").symlink_to(study / "annotations.csv")
    for line in re.findall(r"^    keras-nodules (.*)", (ROOT / "docs" / "fine_tuning.md").read_text(), re.MULTILINE):
        status, _, stderr = run_command(*line.split(), *["--steps=2", "--batch_size=4"] * line.startswith("train"))
        assert status == 0, stderr
    card, start = zoo.card("tuned"), zoo.card("nodule_net")
    assert card.figures_before["cpm"] > 0.8 and card.figures["cpm"] > 0.8
    assert card.threshold != start.threshold and set(card.seen) > set(start.seen)
    assert pd.read_csv("out/scans.csv")["findings"].item() >= 2


@pytest.mark.slow
def test_own_model_page_trains_compares_and_exports_a_network(study, shards, tmp_path, monkeypatch, run_command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(registry, "_ARCHITECTURES", dict(zoo.get_architectures()))
    page = (ROOT / "docs" / "own_model.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    Path("my_net.py").write_text(examples[0])
    Path("path/to").mkdir(parents=True)
    for name, target in {"shards": shards, "held_out": study / "subset1", "path/to/dicom": study / "subset1"}.items():
        Path(name).symlink_to(target)
    pd.read_csv(study / "candidates.csv").query("seriesuid == '1.2.1'").to_csv("candidates.csv", index=False)
    train, *others = (line.split() for line in re.findall(r"^    keras-nodules (.*)", page, re.MULTILINE))
    Path("short.flags").write_text("--steps=3\n--batch_size=4\n")
    assert run_command(*train, "--flagfile=short.flags")[0] == 0
    del sys.modules["my_net"]
    Path("my_net.py").unlink()
    for arguments in others:
        status, stdout, stderr = run_command(*arguments)
        assert status == 0, stderr
        assert arguments[0] != "evaluate" or "mine" in stdout
    assert Path("models/my_net/1/saved_model.pb").is_file()

    variables = {}
    for example in examples:
        exec(example, variables)
    assert (variables["card"].recipe["augment"], variables["features"].output.shape) == ("shift_intensity", (None, 64))
    assert len(variables["findings"]) >= 2


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    for target, anchor in re.findall(r"]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.parametrize("path", ROOT.glob("examples/*.ipynb"), ids=lambda path: path.name)
def test_notebook_is_stored_without_outputs(path):
    cells = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    assert cells and not any(cell["outputs"] or cell["execution_count"] for cell in cells)


def test_serving_example_exports_the_default_models():
    (model_names,) = re.findall(r"for name in (.*); do", (ROOT / "docs" / "serving.md").read_text())
    assert model_names.split() == [
        zoo.DEFAULT_DETECTOR,
        zoo.DEFAULT_REDUCER,
        zoo.DEFAULT_MALIGNANCY_MODEL,
        zoo.DEFAULT_MEASUREMENT_MODEL,
    ]


def test_ci_runs_the_readme_test_command():
    (command,) = re.findall(r"^\s*(python3.14 .*pytest.*)$", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert command in (ROOT / ".ci" / "run").read_text()
