import dataclasses
import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from keras_nodules.assessment import Annotation, Reading
from keras_nodules.errors import InputError
from keras_nodules.metrics import agreement, consensus
from keras_nodules.store import open_store, readings

HEADER = "seriesuid,coordX,coordY,coordZ,diameter_mm,reader,verdict,malignancy,fully_read\n"


@pytest.fixture
def write_feedback(tmp_path):
    """Returns a function that writes one file per reader, from (x, diameter, decision, rating) rows in one scan."""

    def write_files(**readers):
        for name, rows in readers.items():
            lines = (f"s,{x},0,0,{diameter},{name},{decision},{rating},no\n" for x, diameter, decision, rating in rows)
            (tmp_path / f"{name}{len(list(tmp_path.iterdir()))}.csv").write_text(HEADER + "".join(lines))
        return tmp_path

    return write_files


def test_compute_consensus_merges_rows_about_the_same_finding(write_feedback):
    ann = [(0, 4, "accepted", 5), (20, 4, "accepted", ""), (40, 4, "rejected", ""), (60, 4, "", 2)]
    bob = [(2, 6, "missed", 2), (21, 4, "rejected", ""), (40, 4, "", ""), (65, 4, "missed", "")]
    write_feedback(ann=ann, bob=bob, ANN=ann[:1])
    findings = (
        consensus.compute_consensus(consensus.load_feedback([write_feedback(), *write_feedback().glob("bob*")]))
        .set_index("coordX")
        .sort_index()
    )
    assert findings["outcome"].to_dict() == {
        1: "accepted",
        20.5: "disputed",
        40: "rejected",
        60: "unreviewed",
        65: "accepted",
    }
    assert findings.loc[1, ["diameter_mm", "malignancy"]].tolist() == [5, 3.5]


def test_compute_consensus_merges_distant_annotations_only_across_readers(write_feedback):
    two_annotations = [(0, 20, "accepted", ""), (6, 20, "rejected", "")]
    findings = consensus.compute_consensus(
        consensus.load_feedback([write_feedback(ann=two_annotations, bob=two_annotations, cy=[(-7, 18, "missed", "")])])
    )
    assert sorted(zip(findings["coordX"].round(), findings["outcome"], strict=True)) == [
        (-2, "accepted"),
        (6, "rejected"),
    ]


def test_load_feedback_overrides_only_answered_rows_of_an_earlier_undated_file(tmp_path):
    later = "s,0,0,0,4,ann,accepted,5,no\ns,20,0,0,4,ann,,,no\n"
    earlier = "s,0,0,0,4,Ann,rejected,1,yes\ns,20,0,0,4,Ann,rejected,,yes\ns,40,0,0,4,Ann,missed,,yes\n"
    for name, rows, time in [("a.csv", later, 2000), ("b.csv", earlier, 1000)]:
        (tmp_path / name).write_text(HEADER + rows)
        os.utime(tmp_path / name, (time, time))
    rows = consensus.load_feedback([tmp_path])
    findings = consensus.compute_consensus(rows).sort_values("coordX")
    assert findings["outcome"].tolist() == ["accepted", "rejected", "accepted"]
    assert (findings["malignancy"].max(), rows["fully_read"].any()) == (5, False)


def test_load_feedback_replaces_an_earlier_dated_save_and_its_added_rows(tmp_path):
    header = HEADER.replace("\n", ",saved\n")
    (tmp_path / "a.csv").write_text(
        f"{header}s,0,0,0,4,Ann,accepted,5,no,2026-01-02T00:00:00Z\ns,60,0,0,4,,missed,,,\n"
    )
    (tmp_path / "b.csv").write_text(
        f"{header}s,0,0,0,4,Ann,accepted,1,no,2026-01-01T00:00:00Z\ns,40,0,0,4,,missed,,,\n"
    )
    findings = consensus.compute_consensus(consensus.load_feedback([tmp_path])).sort_values("coordX")
    assert (findings["coordX"].tolist(), findings["malignancy"].max()) == ([0, 60], 5)
    (tmp_path / "b.csv").write_text(f"{header}s,0,0,0,4,Ann,accepted,1,no,01.02.2026\n")
    with pytest.raises(InputError, match="saved must be"):
        consensus.load_feedback([tmp_path])


def test_load_feedback_reads_a_results_directory_and_agreement_uses_blinded_decisions(tmp_path):
    def build_annotations(*decisions):
        return tuple(Annotation((20.0 * index, 0.0, 0.0), 5.0, decision) for index, decision in enumerate(decisions))

    for name in ("findings.json", "findings.csv"):
        (tmp_path / name).touch()
    with pytest.raises(InputError, match="no verdicts yet"):
        consensus.load_feedback([tmp_path])
    store = open_store(tmp_path)
    ann = store.save_reading(Reading("s", "NA", build_annotations("accepted", "rejected"), True, True))
    store.save_reading(Reading("s", "Bob", build_annotations("rejected", "accepted"), False, True))
    store.save_reading(dataclasses.replace(ann, annotations=build_annotations("rejected", "accepted")))
    store.save_reading(Reading("clean", "Bob", (), True, True))
    (tmp_path / "s_feedback_Cy.csv").write_text(HEADER + "s,90,0,0,4,Cy,missed,,no\n")
    rows = consensus.load_feedback([tmp_path])
    assert consensus.compute_consensus(rows).sort_values("coordX")["outcome"].tolist() == [
        "rejected",
        "accepted",
        "accepted",
    ]
    assert set(rows.loc[rows["fully_read"], "seriesuid"]) == {"s", "clean"}
    result = agreement.evaluate_agreement([tmp_path], tmp_path / "out")
    assert (result["agreement"]["readers"], result["kappa"]) == (["Bob", "Cy", "NA"], -1)
    readings.reopen_readings(store, "s")
    rows = consensus.load_feedback([tmp_path])
    assert (set(rows.loc[rows["fully_read"], "seriesuid"]), len(rows)) == ({"clean"}, 6)


def test_compute_kappas_equals_cohens_kappa_on_a_two_by_two_table():
    answers = pd.DataFrame([(1, 1)] * 20 + [(1, 0)] * 5 + [(0, 1)] * 10 + [(0, 0)] * 15 + [(1, np.nan)] * 9)
    kappas = agreement.compute_kappas(answers)
    assert (kappas["kappa"], kappas["findings"], kappas["agreed"]) == (pytest.approx(0.4), 50, 35)
    assert kappas["pairs"][0]["kappa"] == kappas["kappa"]


def test_compute_kappas_matches_weighted_contingency_tables():
    rng = np.random.default_rng(0)
    answers = np.clip(rng.integers(5, size=(40, 1)) + rng.integers(-1, [1, 2, 3], (40, 3)), 0, 4)
    weights, observed, expected = np.subtract.outer(range(5), range(5)) ** 2, [], []
    for first, second in [(0, 1), (0, 2), (1, 2)]:
        table = np.histogram2d(answers[:, first], answers[:, second], range(6))[0] / 40
        observed.append((weights * table).sum())
        expected.append((weights * np.outer(table.sum(1), table.sum(0))).sum())
    kappas = agreement.compute_kappas(pd.DataFrame(answers + 1))
    assert [pair["kappa"] for pair in kappas["pairs"]] == pytest.approx(1 - np.divide(observed, expected))
    assert kappas["kappa"] == pytest.approx(1 - sum(observed) / sum(expected))


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        ([[1], [0]], "there is only one reader"),
        ([[1, np.nan], [np.nan, 0]], "no finding in common"),
        ([[1, 0]], "only one finding in common"),
        ([[1, 1], [1, 1]], "the answers never vary"),
    ],
)
def test_compute_kappas_reports_why_kappa_is_undefined(rows, reason):
    kappas = agreement.compute_kappas(pd.DataFrame(rows))
    assert (kappas["kappa"], kappas["undefined"]) == (None, reason)


def test_evaluate_agreement_omits_empty_scans_and_contradictory_decisions(write_feedback, tmp_path):
    (tmp_path / "clean.csv").write_text(HEADER + "t,,,,,,,,yes\n")
    assert agreement.evaluate_agreement([tmp_path], tmp_path / "out")["agreement"]["counts"]["findings"] == 0
    write_feedback(ann=[(0, 4, "accepted", ""), (1, 4, "rejected", "")], bob=[(0, 4, "accepted", "")])
    result = agreement.evaluate_agreement([tmp_path], tmp_path / "out")
    assert result["agreement"]["verdicts"]["comparisons"] == 0
    assert ["clean.csv" in result["warnings"][0], "both accepted and rejected" in result["warnings"][1]] == [True] * 2


@pytest.mark.slow
def test_evaluate_command_writes_agreement_without_importing_tensorflow(write_feedback, tmp_path):
    def build_rows(*decisions):
        return [(20 * index, 5, decision, "") for index, decision in enumerate(decisions)]

    write_feedback(
        ann=build_rows("accepted", "accepted", "rejected", "rejected"),
        bob=build_rows("accepted", *["rejected"] * 3, ""),
    )
    script = "import sys; from keras_nodules import cli; sys.exit(cli.main() or 'tensorflow' in sys.modules)"
    flags = ["evaluate", "--task=agreement", f"--feedback={tmp_path}", f"--output={tmp_path}"]
    process = subprocess.run([sys.executable, "-c", script, *flags], capture_output=True, text=True, check=True)
    lines = [" ".join(line.split()) for line in process.stdout.splitlines()]
    assert lines[0] == "5 findings in 1 scans: 1 accepted, 2 rejected, 1 disputed, 1 unreviewed"
    assert {"ann / bob 4 3 of 4 0.500", "all readers 0 0 of 0 undefined: no finding in common"} <= set(lines)
    result = json.loads((tmp_path / "metrics.json").read_text())
    assert (result["kappa"], result["agreement"]["ratings"]["kappa"]) == (0.5, None)


@pytest.mark.parametrize("flags", [["--task=agreement"], ["--feedback=a.csv"], []])
def test_evaluate_command_exits_with_a_usage_error_without_the_tasks_table(flags, run_command, tmp_path):
    assert run_command("evaluate", f"--output={tmp_path}", *flags)[0] == 2
