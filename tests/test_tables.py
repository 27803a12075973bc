import csv
import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from keras_nodules import tables
from keras_nodules.errors import InputError

HEADER = "seriesuid,coordX,coordY,coordZ"
PLAIN_CSV = f"{HEADER},diameter_mm\n00123,-1.5,2,1003.25,5.5\n1.2.30,4,5,6,7\n"


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_content


CSV_VARIANTS = {
    "plain": PLAIN_CSV,
    "bom and crlf": "\ufeff" + PLAIN_CSV.replace("\n", "\r\n"),
    "old mac": PLAIN_CSV.replace("\n", "\r"),
    "tabs": PLAIN_CSV.replace(",", "\t"),
    "spaces": PLAIN_CSV.replace(",", " , "),
    "trailing commas": PLAIN_CSV.replace("\n", ",,\n"),
    "copied as markdown": f"```csv\n{PLAIN_CSV}```\n",
    "minus sign": PLAIN_CSV.replace("-", "\N{MINUS SIGN}"),
    "title and blank rows": 'Nodules by seriesuid; 5" screen\n\n' + PLAIN_CSV.replace("\n", "\n,,,,\n\n"),
    "decimal commas": "sep=;\nseriesuid;coordX;coordY;coordZ;diameter_mm\n00123;-1,5;2;1003,25;5,5\n1.2.30;4;5;6;7",
    "quoted commas": f'{HEADER},diameter_mm\n"00123","-1,5","2","1003,25","5,5"\n"1.2.30",4,5,6,7',
    "case and order": "Diameter (mm),COORDZ,coord_y,Coord X,SeriesUID\n5.5,1003.25,2,-1.5,00123\n7,6,5,4,1.2.30",
}


@pytest.mark.parametrize("name", ["table.csv", "table.CSV.GZ"])
@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_read_annotations_gives_same_table_for_each_csv_variant(write_file, variant, name):
    content = CSV_VARIANTS[variant].encode()
    frame = tables.read_annotations(write_file(gzip.compress(content) if name.endswith("GZ") else content, name))
    assert frame.to_dict("list") == {
        "seriesuid": ["00123", "1.2.30"],
        "coordX": [-1.5, 4],
        "coordY": [2, 5],
        "coordZ": [1003.25, 6],
        "diameter_mm": [5.5, 7],
    }


def test_reader_indexes_by_line_and_keeps_extra_columns_as_text(write_file):
    frame = tables.read_candidates(write_file(f'title\n{HEADER},Note,\nNA,1,2,3,"two\nlines",x\n\nb,1,2,3,007\n'))
    assert frame.index.tolist() == [3, 6]
    assert frame[["seriesuid", "Note", "column_6"]].to_numpy().tolist() == [["NA", "two\nlines", "x"], ["b", "007", ""]]


@pytest.mark.parametrize(
    ("reader", "content", "message"),
    [
        ("candidates", "", "starts with no header"),
        ("candidates", "seriesuid,x,y,z\n", "needs the columns coordX, coordY, coordZ; line 1 has 'seriesuid,x,y,z'"),
        ("candidates", f"{HEADER},COORDX\n", "two columns are named 'coordX'"),
        ("candidates", f"{HEADER}\na,1,5,2,5,3,5\n", "line 2: 7 cells where 4"),
        ("candidates", f"{HEADER}\n\na,1,2\n", "line 3: coordZ must be a number; found ''"),
        ("candidates", f"{HEADER}\na,1,2,inf\nb,1,2,1_0\n", r"line 2: coordZ .* 'inf' \(2 such rows\)"),
        ("candidates", f'{HEADER}\na,1.5,2,"1,298"\n', "line 2: coordZ .* no thousands separators"),
        ("candidates", f'{HEADER},note\na,1,2,3,"open\nb,1,2,3,x\n', "line 2: unexpected end"),
        ("candidates", f"{HEADER}\n,1,2,3\n", "line 2: seriesuid must be filled in"),
        ("candidates", f"{HEADER},class\na,1,2,3,2\n", "line 2: class must be 0 or 1"),
        ("candidates", f"{HEADER},class\na,1,2,3,1\na,1,2,3,\n", "line 3: class must be 0 or 1; found ''"),
        ("candidates", b"PK\x03\x04", "save it as CSV UTF-8"),
        ("predictions", f"{HEADER},probability\na,1,2,3,NaN\n", "line 2: probability must be a number"),
        ("annotations", f"{HEADER},diameter_mm\na,1,2,3,-1\n", "line 2: diameter_mm must be a number above 0"),
        ("annotations", f"{HEADER},diameter_mm,malignancy\na,1,2,3,4,0\n", "malignancy must be a number from 1 to 5"),
        ("annotations", f"{HEADER},diameter_mm,malignant\na,1,2,3,4,yes\n", "malignant must be 0 or 1; found 'yes'"),
        ("excluded", f"{HEADER},diameter_mm\na,1,2,3,0\n", "above 0, or -1"),
        ("manifest", "seriesuid,path\na,x\na,y\n", "line 3: seriesuid must be unique; found 'a'"),
        ("manifest", "seriesuid,path,subset\na,x,1.5\n", "line 2: subset must be a whole number"),
        ("seriesuids", "id;path\na;x\n", "needs the columns seriesuid"),
    ],
)
def test_reader_error_names_file_and_cause(write_file, reader, content, message):
    with pytest.raises(InputError, match=rf"table\.csv.*{message}"):
        getattr(tables, f"read_{reader}")(write_file(content))


def test_reader_rejects_unreadable_files(write_file, tmp_path):
    compressed = gzip.compress(PLAIN_CSV.encode())
    for path in (
        write_file(compressed[:-12], "cut.csv.gz"),
        write_file(PLAIN_CSV, "plain.csv.gz"),
        tmp_path / "absent.csv",
        tmp_path,
    ):
        with pytest.raises(InputError, match=f"{path.name}: cannot be read"):
            tables.read_annotations(path)


def test_reader_returns_empty_table_for_header_only(write_file):
    frame = tables.read_predictions(write_file(f"{HEADER},probability,class\n"))
    assert frame[tables.POSITION].to_numpy().shape == (0, 3)
    assert frame["probability"].dtype == float


def test_read_manifest_resolves_paths_against_its_directory(write_file, tmp_path):
    frame = tables.read_manifest(
        write_file("seriesuid,Path,patient,subset,mask\na,ct\\é 1.nii,007,3,m.nii\nb,/ct/b,,,\n")
    )
    assert frame["path"].tolist() == [str(tmp_path / "ct" / "é 1.nii"), "/ct/b"]
    assert frame["mask"].tolist() == [str(tmp_path / "m.nii"), ""]
    assert frame["patient"].tolist() == ["007", ""]
    assert frame["subset"].array.equals(pd.array([3, None], dtype="Int64"))


def test_read_excluded_defaults_unmeasured_diameter_to_10_mm(write_file):
    frame = tables.read_excluded(write_file(f"{HEADER},diameter_mm\na,-1,2,3,-1\na,1,2,3,4\n"))
    assert frame[["coordX", "diameter_mm"]].to_numpy().tolist() == [[-1, 10], [1, 4]]


@pytest.mark.parametrize(
    "content", ["007\r\n\r\n1.20\r\n", "SeriesUID\n007\n1.20", "n;seriesuid\n1;007\n2;1.20\n3;007"]
)
def test_read_seriesuids_accepts_id_list_or_table(write_file, content):
    assert tables.read_seriesuids(write_file(content)) == ["007", "1.20"]


def test_numeric_columns_selects_extra_numeric_columns(write_file):
    rows = 'a,1.5,2,3,4,2.5,"4,5",left,,007\nb,1,2,3,4,,NA,3,,008\n'
    frame = tables.read_annotations(write_file(f"{HEADER},diameter_mm,malignancy,texture,side,empty,patient\n{rows}"))
    expected = pd.DataFrame({"malignancy": [2.5, np.nan], "texture": [4.5, np.nan]}, frame.index)
    pd.testing.assert_frame_equal(tables.numeric_columns(frame), expected)


def test_read_clinical_returns_both_ids_and_text_columns(write_file):
    frame = tables.read_clinical(write_file("Title\nAGE;Patient;\n61,5;NA;\nNA;007;\n"), ["smoking", "age"])
    assert frame.to_dict("list") == {"seriesuid": ["", ""], "patient": ["NA", "007"], "age": ["61,5", ""]}
    assert tables.parse_bounded_columns(frame, {"age": (18, 120)}, "t.csv")["age"].dropna().to_dict() == {3: 61.5}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("age\n60\n", "needs a header with a column seriesuid or patient$"),
        ("id,age\n7,60\n", "line 1: unknown column 'id'; allowed are seriesuid, patient, age$"),
        ("patient,,age\n7,x,60\n", "column 2 has values but no name$"),
    ],
)
def test_read_clinical_rejects_invalid_header(write_file, content, message):
    with pytest.raises(InputError, match=message):
        tables.read_clinical(write_file(content), ["age"])


def test_require_known_scans_reports_line_of_unknown_scan(write_file):
    frame = tables.read_candidates(write_file(PLAIN_CSV))
    tables.require_known_scans(frame, ["00123", "1.2.30", "other"], "candidates.csv")
    with pytest.raises(InputError, match=r"candidates\.csv, line 3: .*'1\.2\.30'"):
        tables.require_known_scans(frame, ["00123"], "candidates.csv")


def test_require_inside_scan_hints_at_coordinates_only_if_most_rows_are_outside(write_file):
    frame = tables.read_candidates(write_file(PLAIN_CSV))
    tables.require_inside_scan(frame, [True, True], "candidates.csv")
    with pytest.raises(InputError, match=r"candidates\.csv, line 3: \(4, 5, 6\) lies outside scan 1\.2\.30$"):
        tables.require_inside_scan(frame, [True, False], "candidates.csv")
    with pytest.raises(InputError, match=r"line 2: .*2 of 2 rows.*voxel or RAS"):
        tables.require_inside_scan(frame, [False, False], "candidates.csv")


def test_write_escapes_formulas_but_not_numbers(tmp_path):
    frame = pd.DataFrame({"=name": ["=1+1", "@a", "-b", "-1.5", Path("+c"), None], "x": -2.5})
    tables.write(frame, tmp_path / "new" / "out.csv")
    names, numbers = zip(*csv.reader((tmp_path / "new" / "out.csv").read_text().splitlines()), strict=True)
    assert names == ("'=name", "'=1+1", "'@a", "'-b", "-1.5", "'+c", "")
    assert set(numbers) == {"x", "-2.5"}
    assert frame.iloc[0, 0] == "=1+1"


SPECIAL_TEXT = st.text("=+-@'\",;|\t\r\n 01.eé", min_size=1)


@given(st.lists(st.tuples(SPECIAL_TEXT, st.floats(allow_nan=False, allow_infinity=False), SPECIAL_TEXT)))
@example([(text, 0.1, text) for text in ("00123", "NA", "'=a", "'a", " a ", "-5", "'-5", "a\rb", "seriesuid")])
def test_write_and_read_round_trip(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "round_trip.csv.gz"
    frame = pd.DataFrame(rows, columns=["seriesuid", "coordX", "=note"]).assign(coordY=1.0, coordZ=-2.0)
    tables.write(frame, path)
    assert tables.read_candidates(path).to_dict("list") == frame.to_dict("list")


@given(st.text('a1.,;"\n\r\t -\0', max_size=30))
def test_reader_parses_arbitrary_text_or_raises_single_line_error(tmp_path_factory, body):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(f"{HEADER}\na,1,2,3{body}")
    try:
        assert np.isfinite(tables.read_candidates(path)[tables.POSITION].to_numpy()).all()
    except InputError as error:
        assert len(str(error).splitlines()) == 1


FEEDBACK_CSV = (
    f"{HEADER},diameter_mm,reader,verdict,malignancy,fully_read\n"
    "a,1.5,2,3,6,Ann,accepted,4,yes\na,20,2,3,5,Ann,rejected,,yes\na,40,2,3,5,Ann,,,yes\n"
    "b,,,,,Ann,,,no\na,60,2,3,7,,missed\nb,1,2,3,4,,accepted,2,\n"
)


@pytest.mark.parametrize(
    "text",
    [
        FEEDBACK_CSV,
        "\ufeff" + FEEDBACK_CSV.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
        FEEDBACK_CSV.replace("yes", "TRUE")
        .replace("no", "FALSE")
        .replace("missed", " Missed")
        .replace(",,,,,", ",NA,,,,"),
    ],
)
def test_read_feedback_fills_blank_reader_and_fully_read(write_file, text):
    rows = tables.read_feedback(write_file(text))
    assert rows["verdict"].tolist() == ["accepted", "rejected", "", "", "accepted", "accepted"]
    assert rows["fully_read"].tolist() == [True, True, True, False, True, False]
    assert set(rows["reader"]) == {"Ann"}
    np.testing.assert_array_equal(rows["coordX"], [1.5, 20, 40, np.nan, 60, 1])
    np.testing.assert_array_equal(rows["malignancy"], [4, *[np.nan] * 4, 2])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("a,1,2,3,4,,maybe,,", "verdict must be accepted, missed, rejected or blank; found 'maybe'"),
        ("a,,,,,,missed,,", "coordX must be a number"),
        ("a,1,2,3,0,,missed,,", "diameter_mm must be a number above 0"),
        ("a,1,2,3,4,,missed,6,", "malignancy must be a number from 1 to 5"),
        ("a,1,2,3,4,,missed,,partly", "fully_read must be yes, no or blank"),
        ("a,1,2,3,4,,missed,,no", "fully_read is no here, but yes"),
        (",,,,,Ann,,,yes", "seriesuid must be filled in"),
    ],
)
def test_read_feedback_rejects_invalid_row(write_file, row, cause):
    with pytest.raises(InputError, match=f"line 8: {cause}"):
        tables.read_feedback(write_file(FEEDBACK_CSV + row))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("name", ["NA", "null", "Zoë Œ. Müller"])
def test_read_feedback_preserves_reader_name(write_file, name, encoding):
    assert set(tables.read_feedback(write_file(FEEDBACK_CSV.replace("Ann", name).encode(encoding)))["reader"]) == {name}


@pytest.mark.parametrize("reader", ["feedback", "excluded", "candidates"])
@pytest.mark.parametrize("cell", ["-140123", "-140.123,00", "-140.123.456"])
def test_reader_rejects_decimal_point_parsed_as_thousands_separator(write_file, reader, cell):
    content = f"seriesuid;coordX;coordY;coordZ;diameter_mm;verdict\na;1;2;{cell};6;accepted\n"
    with pytest.raises(InputError, match=r"line 2: coordZ .*thousands separator"):
        getattr(tables, f"read_{reader}")(write_file(content))


def test_read_annotations_rejects_feedback_file(write_file):
    with pytest.raises(InputError, match="readers' feedback, not a list of nodules"):
        tables.read_annotations(write_file(FEEDBACK_CSV.replace("verdict", "Verdict")))


def test_read_annotations_rejects_summary_row(write_file):
    with pytest.raises(InputError, match="line 4: a row of totals"):
        tables.read_annotations(
            write_file(f"{HEADER},diameter_mm,malignancy\na,1,2,3,4,3\nb,1,2,3,4,3\nTotal,2,4,6,8,6")
        )
