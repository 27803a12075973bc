import datetime

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_nodules import tables
from keras_nodules.errors import InputError

DATES = st.dates(datetime.date(1950, 1, 1), datetime.date(2100, 1, 1))


def parse_cells(*cells):
    return tables.parse_dates(pd.Series(cells, range(2, 2 + len(cells)), str, "date"), "scans.csv")


@given(
    DATES, st.sampled_from(["%Y-%m-%d", "%Y%m%d", "%Y/%m/%d 08:30", "%Y-%m-%dT23:00:00-05:00", "%d %b %Y", "%B %d, %Y"])
)
def test_parse_dates_accepts_leading_year_or_month_name(day, date_format):
    assert parse_cells(day.strftime(date_format), "").tolist() == [pd.Timestamp(day), pd.NaT]


@given(DATES, st.sampled_from(["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y"]))
def test_parse_dates_accepts_trailing_year_only_if_unambiguous(day, date_format):
    if day.day > 12 or day.day == day.month:
        assert parse_cells(day.strftime(date_format))[2].date() == day
    else:
        with pytest.raises(InputError, match=r"line 3: .*either way round"):
            parse_cells("31/03/2024", day.strftime(date_format))


@pytest.mark.parametrize("cell", ["2024-02-30", "45382", "2024", "13/02/24", "202431", "soon"])
def test_parse_dates_rejects_invalid_date(cell):
    with pytest.raises(InputError, match="line 2: date must be year-month-day"):
        parse_cells(cell)
