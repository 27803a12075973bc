import pytest

from keras_nodules import clinical
from keras_nodules.errors import InputError


def build_csv(columns, rows):
    return f"patient,{columns}\n" + "".join(f"P7,{row}\n" for row in rows.split())


@pytest.mark.parametrize(
    ("columns", "rows", "expected"),
    [
        ("temperature_c", "36.5 36.6 38", {"fever": True}),
        ("temperature_c", "37.9", {"fever": False}),
        ("Temperature (°F)", "100.4", {"fever": True}),
        ("temperature_f", "100.3", {"fever": False}),
        ("breathing_rate", "20 20 45", {"breathlessness": False}),
        ("breathing_rate", "21", {"breathlessness": True}),
        ("heart_rate", "70 100 180", {"irregular_heart_rate": False}),
        ("heart_rate", "101", {"irregular_heart_rate": True}),
        ("heart_rate", "59", {"irregular_heart_rate": True}),
        ("systolic,diastolic", "130,70 140,70", {"high_blood_pressure": True}),
        ("systolic,diastolic", "120,85", {"high_blood_pressure": True}),
        ("systolic,diastolic", "134,84", {"high_blood_pressure": False}),
        ("systolic", "150", {"high_blood_pressure": True}),
        ("systolic", "120", {}),
        ("date,weight_kg", "2024-05-01,75.9 2024-01-01,80", {"weight_loss": True}),
        ("date,weight_kg", "2024-05-01,80 2024-01-01,70", {"weight_loss": False}),
        ("date,weight_kg", "2024-01-01,80 2024-05-01,76", {"weight_loss": False}),
        ("date,weight_kg", "2024/1/1,80 2024-01-20T08:00:00+01:00,74", {"weight_loss": True}),
        ("date,weight_kg", "2024-01-01,80 2024-01-20,80", {}),
        ("date,weight_kg", "2023-01-01,90 2024-01-01,80", {}),
        ("date,weight_kg", "2024-01-01,90 2024-01-01,80", {}),
        ("date,weight_kg,weight_lb", "2024-01-01,,176 2024-05-01,80,", {"weight_loss": False}),
    ],
)
def test_detect_symptoms_applies_thresholds(read_patients, columns, rows, expected):
    measured = read_patients(readings=build_csv(columns, rows))["1.2.3"].measured
    assert {name: symptom.is_present for name, symptom in measured.items()} == expected


def test_read_combines_scan_and_patient_readings(read_patients):
    patients = read_patients(readings="seriesuid,patient,temperature_c\n,00123,37\n1.2.2,,39\n")
    assert [patients[scan].features()["fever"] for scan in ("1.2.1", "1.2.2")] == [0, 1]
    assert not patients["1.2.3"].measured


@pytest.mark.parametrize(
    ("columns", "rows", "message"),
    [
        ("temperature", "37", "line 1: unknown column 'temperature'; allowed are .*temperature_c, temperature_f"),
        ("temperature_c", "37 98.6", "line 3: temperature_c must be a number from 30 to 45; found '98.6'"),
        ("heart_rate", "0", "line 2: heart_rate must be a number from 20"),
        ("systolic,diastolic", "80,120", "line 2: systolic must exceed diastolic"),
        ("weight_kg", "80", "line 2: a weight needs a date"),
        ("date,weight_kg", "01/02/2024,80", "line 2: date must be year-month-day.* found '01/02/2024'"),
        ("date,weight_kg", "2024-02-30,80", "line 2: date must be"),
    ],
)
def test_parse_readings_rejects_invalid_value(read_patients, columns, rows, message):
    with pytest.raises(InputError, match=rf"readings\.csv, {message}"):
        read_patients(readings=build_csv(columns, rows))


def test_fast_pulse_is_not_described_as_arrhythmia(read_patients):
    patient = read_patients(readings="patient,heart_rate\nP7,107")["1.2.3"]
    [evidence] = clinical.assess(None, patient).facts
    assert (evidence.label, evidence.value) == ("Abnormal heart rate", "yes")
    assert evidence.source.endswith("the rhythm is not measured")
