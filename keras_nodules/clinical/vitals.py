"""Derives symptoms from wearable readings, by standard thresholds for adults at rest."""

import dataclasses

import pandas as pd

from keras_nodules import tables
from keras_nodules.storage import PathLike

# Physiological limits for adults. A value outside them indicates a wrong unit or a sensor dropout.
_VALID_RANGES = {
    "temperature_c": (30, 45),
    "temperature_f": (86, 113),
    "heart_rate": (20, 250),
    "breathing_rate": (4, 70),
    "systolic": (50, 300),
    "diastolic": (25, 200),
    "weight_kg": (20, 400),
    "weight_lb": (44, 880),
}
COLUMNS = ("date", *_VALID_RANGES)

_KG_PER_LB = 0.45359237
_WEIGHT_LOSS_PERIOD = pd.DateOffset(months=6)
_MIN_DAYS_TO_EXCLUDE_WEIGHT_LOSS = 30


@dataclasses.dataclass(frozen=True)
class MeasuredSymptom:
    """A symptom derived from wearable readings.

    Attributes:
        is_present: Whether the readings meet the threshold.
        measurement: The statistic that was compared with the threshold, as text.
        threshold: The threshold and its source, as text.
    """

    is_present: bool
    measurement: str
    threshold: str


def parse_readings(text: pd.DataFrame, path: PathLike) -> pd.DataFrame:
    """Validates wearable readings, and converts them to metric units.

    Args:
        text: The table from `tables.read_clinical`.
        path: Its file, for error messages.

    Returns:
        `COLUMNS`, with `temperature_f` merged into `temperature_c` and `weight_lb` into `weight_kg`.

    Raises:
        InputError: A value is outside its range, or a weight has no valid date.
    """
    text = text.reindex(columns=COLUMNS, fill_value="")
    rows = tables.parse_bounded_columns(text, _VALID_RANGES, path)
    tables.reject_rows(rows["systolic"] <= rows["diastolic"], text["systolic"], path, "systolic must exceed diastolic")
    # Rounded, so that 100.4 F is exactly 38 C.
    rows["temperature_c"] = rows["temperature_c"].fillna(((rows.pop("temperature_f") - 32) / 1.8).round(2))
    rows["weight_kg"] = rows["weight_kg"].fillna(rows.pop("weight_lb") * _KG_PER_LB)
    rows["date"] = tables.parse_dates(text["date"], path)
    is_undated_weight = rows["date"].isna() & rows["weight_kg"].notna()
    tables.reject_rows(is_undated_weight, None, path, "a weight needs a date, to distinguish a loss from a gain")
    return rows


def detect_symptoms(rows: pd.DataFrame) -> dict[str, MeasuredSymptom]:
    """Applies the thresholds to one patient's readings.

    Args:
        rows: That patient's rows from `parse_readings`.

    Returns:
        The symptoms by name. A symptom for which the readings are insufficient has no entry.
    """
    symptoms: dict[str, MeasuredSymptom | None] = {}
    if pd.notna(maximum := rows["temperature_c"].max()):
        symptoms["fever"] = MeasuredSymptom(bool(maximum >= 38), f"highest {maximum:g} C", "38 C or more (CDC)")
    # Medians, because a wearable also records during exercise.
    if pd.notna(rate := rows["breathing_rate"].median()):
        symptoms["breathlessness"] = MeasuredSymptom(bool(rate > 20), f"median {rate:g}/min", "over 20/min (NEWS2)")
    if pd.notna(pulse := rows["heart_rate"].median()):
        threshold = "outside 60-100/min (MedlinePlus); the rhythm is not measured"
        symptoms["irregular_heart_rate"] = MeasuredSymptom(not 60 <= pulse <= 100, f"median {pulse:g}/min", threshold)
    symptoms["high_blood_pressure"] = _detect_high_blood_pressure(rows["systolic"].mean(), rows["diastolic"].mean())
    symptoms["weight_loss"] = _detect_weight_loss(rows.groupby("date")["weight_kg"].median().dropna())
    return {name: symptom for name, symptom in symptoms.items() if symptom}


def _detect_high_blood_pressure(systolic: float, diastolic: float) -> MeasuredSymptom | None:
    is_high = bool(systolic >= 135 or diastolic >= 85)
    # Either pressure suffices for a positive result, but a negative one requires both.
    if not is_high and (pd.isna(systolic) or pd.isna(diastolic)):
        return None
    pressures = "/".join("?" if pd.isna(mean) else f"{mean:.4g}" for mean in (systolic, diastolic))
    return MeasuredSymptom(is_high, f"mean {pressures} mmHg", "135/85 mmHg or more (NICE, at home)")


def _detect_weight_loss(weights_by_date: pd.Series) -> MeasuredSymptom | None:
    if weights_by_date.empty:
        return None
    last_date = weights_by_date.index[-1]
    recent_weights = weights_by_date[last_date - _WEIGHT_LOSS_PERIOD :]
    has_loss = bool(round(1 - recent_weights[last_date] / recent_weights.max(), 6) > 0.05)
    if not has_loss and (last_date - recent_weights.index[0]).days < _MIN_DAYS_TO_EXCLUDE_WEIGHT_LOSS:
        return None
    measurement = f"highest {recent_weights.max():.1f} kg, last {recent_weights[last_date]:.1f} kg"
    return MeasuredSymptom(has_loss, measurement, "over 5 percent in six months (Fearon 2011)")
