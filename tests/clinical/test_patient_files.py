import math

import pandas as pd
import pytest

from keras_nodules import clinical, tables
from keras_nodules.errors import InputError

PLAIN_CSV = "patient,age,smoking,cough,cyfra_21_1\n00123,67.5,yes,no,positive\nP7,,no,,\n"
CSV_VARIANTS = {
    "plain": PLAIN_CSV,
    "spreadsheet": "\ufeffClinic list;;\r\n\r\n" + PLAIN_CSV.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
    "typed": "CYFRA 21-1\tCough\tSmoking\tAGE\tPatient\nPOS\tN\tFormer\t67.5\t00123\nNA\tunknown\tnever\tUnknown\tP7",
    "pandas": "patient,age,smoking,cough,cyfra_21_1\n00123,67.5,True,0.0,positive\nP7,NaN,False,,\n",
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_read_gives_same_patients_for_each_csv_variant(read_patients, variant):
    first = clinical.Patient({"age": 67.5, "smoking": 1, "cough": 0, "cyfra_21_1": 1})
    expected = {"1.2.1": first, "1.2.2": first, "1.2.3": clinical.Patient({"smoking": 0}), "007": clinical.Patient()}
    assert read_patients(CSV_VARIANTS[variant]) == expected


def test_read_applies_row_with_seriesuid_to_that_scan_only(read_patients):
    patients = read_patients("seriesuid,patient,age\n1.2.1,00123,60\n007,unlisted,70\n,P7,80\n")
    assert [patient.reported.get("age") for patient in patients.values()] == [60, None, 80, 70]


def test_read_without_rows_leaves_every_feature_missing(read_patients):
    assert (
        read_patients()
        == read_patients("patient,age\n", "seriesuid,date,weight_kg\n")
        == read_patients("seriesuid\n007\n", "patient\nP7\n")
    )
    values = read_patients()["007"].features()
    assert tuple(values) == clinical.FEATURES
    assert all(map(math.isnan, values.values()))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("patient,smokng\nP7,yes", "line 1: unknown column 'smokng'; allowed are .*smoking"),
        ("patient,cough\nP7,a lot", "line 2: cough must be yes, no or blank; found 'a lot'"),
        ("patient,cea\nP7,1.0", "line 2: cea must be positive, negative or blank; found '1.0'"),
        ("patient,age\nP7,999", "line 2: age must be a number from 18 to 120; found '999'"),
        ("patient,age\nP7,50\nP8,50", "line 3: patient must be the PatientID .* found 'P8'"),
        ("patient,age\n007,50", "line 2: .*or a patient in the scans' manifest"),
        ("patient,age\n123,50", "line 2: .*leading zeros.* found '123'"),
        ("seriesuid,age\n1.2.9,50", "line 2: seriesuid must name one of the given scans; found '1.2.9'"),
        ("seriesuid,patient\n1.2.1,P7", "line 2: patient must be the one that the manifest or the header gives"),
        ("seriesuid,patient\n1.2.2,\n,00123", "line 3: scan '1.2.2' already has a row on line 2"),
        ("patient,age\n,50", "line 2: seriesuid or patient must be filled in"),
    ],
)
def test_read_error_names_line_and_cause(read_patients, content, message):
    with pytest.raises(InputError, match=rf"patients\.csv, {message}"):
        read_patients(content)


@pytest.mark.parametrize(
    "content",
    [
        "Jane Roe,1954-03-02,yes,yes\n",
        "patient,name,born\nP7,Jane Roe,1954-03-02\n",
        "patient,age\nP7,1954-03-02\n",
        "patient,age\nP7,1954\n",
        "patient,age,\nP7,60,Jane Roe\n",
    ],
)
def test_read_error_omits_name_and_birth_date(read_patients, tmp_path, content):
    with pytest.raises(InputError) as error_info:
        read_patients(content)
    message = str(error_info.value).removeprefix(str(tmp_path))
    assert "Roe" not in message
    assert "1954" not in message


def test_parse_features_of_annotations_matches_patients_file(read_patients, tmp_path):
    path = tmp_path / "annotations.csv"
    header = "seriesuid,coordX,coordY,coordZ,diameter_mm,note,CEA,Age,smoking\n"
    path.write_text(f"{header}a,1,2,3,4,x,negative,61.2534,current\nb,1,2,3,4,y,,NA,never\n")
    features = clinical.parse_features(tables.read_annotations(path), path)
    assert features.columns.tolist() == ["age", "smoking", "cea"]
    patients = read_patients("seriesuid,cea,age,smoking\n1.2.1,negative,61.2534,current\n1.2.2,,,never\n")
    expected = pd.DataFrame([patients[scan].features() for scan in ("1.2.1", "1.2.2")], features.index)
    pd.testing.assert_frame_equal(features, expected[features.columns])


def test_parse_features_accepts_typed_columns_and_rejects_invalid_values():
    table = pd.DataFrame({"age": [60, None], "cough": [True, False], "fever": [None, 1], "other": "x"}, [2, 3])
    assert clinical.parse_features(table, "t.csv").fillna(-1).to_numpy().tolist() == [[60, -1, 1], [-1, 1, 0]]
    assert clinical.parse_features(table[["other"]], "t.csv").shape == (2, 0)
    with pytest.raises(InputError, match=r"t\.csv, line 3: pain must be yes, no or blank; found '2'"):
        clinical.parse_features(table.assign(pain=[0, 2]), "t.csv")
    with pytest.raises(InputError, match="two columns are named 'age'"):
        clinical.parse_features(table.assign(Age=50), "t.csv")
