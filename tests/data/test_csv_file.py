import numpy as np
import pytest

from mstrain.data import CsvFile
from tests.data.loading import everything, takes

CLEAN = "length,weight,kind\n5.1,1250.5,oak\n-4.9,980,elm\n0.25,15000,oak\n"
X = np.array([[5.1, 1250.5], [-4.9, 980], [0.25, 15000]], np.float32)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def remarked(*cells):
    return "".join(f"{line},{cell}\n" for line, cell in zip(CLEAN.splitlines(), cells))


SAME = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "bars and spaces": CLEAN.replace(",", " | "),
    "decimal commas": EUROPEAN,
    "tabs and decimal commas": EUROPEAN.replace(";", "\t"),
    "quoted decimal commas": "".join('"' + line.replace(";", '","') + '"\n' for line in EUROPEAN.splitlines()),
    "thousands": EUROPEAN.replace("1250", "1.250").replace("15000", "15.000"),
    "currency": CLEAN.replace("1250.5", '"$1,250.50"').replace("-4.9", "(4.9)").replace("0.25", "25%"),
    "trailing minus and wide digits": CLEAN.replace("-4.9", "4.9-").replace("5.1", "\uff15\uff0e\uff11"),
    "spaces": CLEAN.replace(",", "  "),
    "np.savetxt": "# " + CLEAN.replace(",", " "),
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "title": "Trees, 2024\n\n" + EUROPEAN,
    "padded titles": "sep=,\nTrees,,\nExported,2024,\n" + CLEAN,
    "title as wide as the table": "Trees, measured, in May\n" + CLEAN,
    "letter case": CLEAN.replace("length,weight,kind", " Length ,WEIGHT,Kind"),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "index": "".join(f"{index},{line}\n" for index, line in zip(["", 0, 1, 2], CLEAN.splitlines())),
    "numbered columns": CLEAN.replace("length,weight", "0,1"),
    "totals": CLEAN + "Total,17230.5,\n",
    "totals named among the labels": CLEAN + "0.45,17230.5,Total\n",
    "units": CLEAN.replace("kind\n", "kind\ncm,kg,\n"),
    "units with dashes": CLEAN.replace("kind\n", "kind\n-,-,-\n"),
    "units for every column": CLEAN.replace("kind\n", "kind\n[cm],kg/m³,species\n"),
    "group names": "Size,Size,Class of tree\n" + CLEAN,
    "groups named as labels are": "Features,Features,Target\n" + CLEAN,
    "code fence": f"```csv\n{CLEAN}```\n",
    "remarks": remarked("Remarks", "checked", "", '"split, 2 trunks"'),
    "remarks that are numbers": remarked("Note", "", "12", ""),
    "remarks on two lines": remarked("Comment", '"leans\nnorth, 5"', "ok", "ok"),
    "rare remarks under another name": remarked("Bemerkung", "", "krank", ""),
    "remarks without their delimiter": remarked("Remarks", "", "ill", "").replace(",\n", "\n"),
    "header twice": CLEAN.replace("elm\n", "elm\nlength,weight,kind\n"),
}


@pytest.fixture
def table(tmp_path):
    def write(text, *arguments, **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.csv"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return CsvFile(path, *arguments, **options)

    return write


@pytest.mark.parametrize("label", ["kind", None])
@pytest.mark.parametrize("form", SAME)
def test_gives_the_clean_result(table, form, label):
    data = table(SAME[form], label, header=True if form == "numbered columns" and not label else None)
    x, y = everything(data.bind(takes(2), {}))
    np.testing.assert_array_equal(x, X)
    np.testing.assert_array_equal(everything(data)[0], X)
    assert (y.tolist(), data.classes) == ([1, 0, 1], ["elm", "oak"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("980", "", "row 3, column 'weight': the value is missing"),
        ("5.1,1250.5", "N/A,NaN", "row 2, column 'length': the value is missing"),
        ("5.1", "five", "row 2, column 'length': expected a finite number, got 'five'"),
        ("980", "1e39", "row 3, column 'weight': expected a finite number"),
        ("980", "9_80", "row 3, column 'weight': expected a finite number"),
        ("980", '"98,5"', "row 3, column 'weight': expected a finite number with '.' as its decimal mark"),
        ("980", "98,5", "row 3: expected 3 cells, got 4"),
        ("980,", "", "row 3: expected 3 cells, got 2"),
        ("elm", "", "row 3, column 'kind': the label is missing"),
        ("elm", "Oak", "row 3, column 'kind': 'Oak' is nearly 'oak'"),
        (",oak\n-", ',"oak\n-', "row 2: a cell runs on over the rows below. Is a quotation mark left open"),
        ("1250.5", '"1250.5', "row 2: a cell runs on"),
        ("oak\n-4.9,980,elm", '"oak\n-4.9,980,elm"', "row 2: a cell runs on"),
        ("elm", "-", "row 3, column 'kind': the label is missing"),
        ("weight", "LENGTH", "row 1: 2 columns are called 'length'"),
        ("kind", "kinds", "no column 'kind'.*Did you mean 'kinds'"),
    ],
)
def test_refusals_name_the_row_and_the_cause(table, old, new, message):
    with pytest.raises(ValueError, match=message):
        table(CLEAN.replace(old, new), "kind").bind(takes(2), {})


@pytest.mark.parametrize(("text", "decimal"), [("a;y\n1.234;0\n", "."), ("a\ty\n1,234\t0\n", ",")])
def test_a_doubtful_decimal_mark_must_be_given(table, text, decimal):
    with pytest.raises(ValueError, match=r"row 2, column 'a': .* may be"):
        table(text)
    assert everything(table(text, decimal=decimal))[0] == np.float32(1.234)


def test_other_encodings_are_named(table):
    with pytest.raises(ValueError, match="give its encoding"):
        table(CLEAN.encode("utf-16"))
    with pytest.raises(ValueError, match="encoding: expected one such as"):
        table(CLEAN, encoding="ansi text")
    np.testing.assert_array_equal(everything(table(CLEAN.encode("utf-16"), encoding="utf-16"))[0], X)


def test_without_a_header_no_row_is_lost(table):
    body = CLEAN.split("\n", 1)[1]
    np.testing.assert_array_equal(everything(table(body))[0], X)
    assert everything(table("7,0.5,1\n3,2,4\n", 1))[1].tolist() == [7, 3]
    with pytest.raises(ValueError, match="row 1, column '2': the value is missing"):
        everything(table(body.replace("1250.5", "")))


def test_columns_classes_and_scales_follow_the_model(table):
    trained = table(CLEAN, standardize=True).bind(takes(2), {}).fitted_to()
    np.testing.assert_allclose(everything(trained)[0], (X - X.mean(0)) / X.std(0), rtol=1e-5)
    x, y = everything(table("id,KIND,Weight,Length\nt1,oak,15000,0.25\n").bind(takes(2), trained.metadata))
    np.testing.assert_array_equal(x, everything(trained)[0][2:])
    assert y.tolist() == [1]
    assert everything(table("weight,length,kind\n1,2,\n").bind(takes(2), trained.metadata))[1] is None
    for other, message in [
        (table("length,height\n1,2\n"), "no column 'weight'"),
        (table(CLEAN.replace("elm", "ash")), "row 3: 'ash' is not one of the classes"),
        (table(CLEAN, standardize=False), "trained with True"),
        (table(CLEAN, classes=["oak", "elm"]), "trained with"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.bind(takes(2), trained.metadata)


def test_scales_never_come_from_the_rows_to_predict(table):
    with pytest.raises(ValueError, match="the model records no scales"):
        everything(table(CLEAN, standardize=True).bind(takes(2), {}))
    with pytest.raises(ValueError, match="for each of 2 columns"):
        table(CLEAN).bind(takes(2), {"table": {"mean": [0], "std": [1]}})


def test_without_a_header_rows_to_predict_may_lack_the_label(table):
    trained = table("7,0.5,1\n3,2,4\n", 1).bind(takes(2), {})
    x, y = everything(table("0.5,1\n").bind(takes(2), trained.metadata))
    assert (x.tolist(), y) == ([[0.5, 1]], None)


def test_a_title_with_a_number_does_not_make_spaces_the_delimiter(table):
    assert table("Survey of 2024\nmean height\n1.5\n2.5\n").columns == ["mean height"]


def test_an_accent_is_one_class_however_it_is_encoded(table):
    assert table("a,label\n1,caf\xe9\n2,cafe\u0301\n3,tea\n").labels.tolist() == [0, 0, 1]


def test_numeric_classes_are_found_by_value(table):
    assert table("a,label\n1,0.1\n2,2.5\n", classes=[2.5, 0.1]).labels.tolist() == [1, 0]
    assert table("a,label\n1,010\n2,007\n", classes=["007", "010"]).labels.tolist() == [1, 0]


def test_numeric_labels_stay_numbers(table):
    data = table("a,label\n1,3\n2,7.0\n")
    assert (data.labels.tolist(), len(data.classes), "classes" in data.metadata) == ([3, 7], 8, False)
    assert data.with_classes([3, 7]).labels.tolist() == [0, 1]
    assert table("a;y\n1;0,5\n2;7\n").labels.tolist() == [0.5, 7]


def test_fits_the_models_input(table):
    data = table("note,a,b,c,d,label\nfine,1,2,3,16777217,0\n")
    assert everything(data.bind(takes(2, 2, dtype=np.int64), {}))[0].tolist() == [[[1, 2], [3, 16777217]]]
    with pytest.raises(ValueError, match=r"takes \(3,\) features, got 5 columns"):
        data.bind(takes(3), {})
    with pytest.raises(ValueError, match="whole numbers"):
        table(CLEAN).bind(takes(2, dtype=np.int32), {})


@pytest.mark.parametrize("units", ["cm,kg,name", "(cm),%,-", "furlongs,stones,"])
def test_units_are_not_taken_for_the_names(table, units):
    data = table(CLEAN.replace("kind\n", f"kind\n{units}\n"))
    assert (data.columns, data.label, len(data)) == (["length", "weight"], "kind", 3)


@pytest.mark.parametrize(
    ("first", "labels"),
    [("2019,2020,2021,kind", "aba"), ("17,3,52,kind", "ababa"), ("2019,2020,2021,2022", "010")],
)
def test_a_first_row_of_numbers_that_may_be_names_must_be_settled(table, first, labels):
    text = first + "".join(f"\n{row}.5,{row * row},7,{label}" for row, label in enumerate(labels))
    with pytest.raises(ValueError, match=r"row 1: cannot tell .* header=True or False"):
        table(text)
    assert [len(table(text, header=header)) for header in (True, False)] == [len(labels), len(labels) + 1]


def test_the_labels_name_settles_a_header_of_years(table):
    assert table("2019,2020,kind\n1.5,2,a\n4.5,5,b\n", "kind").columns == ["2019", "2020"]


def test_signs_are_part_of_a_label(table):
    assert table("p,class\n1,+\n4,-\n").classes == ["+", "-"]
    assert table("p,class\n1,BBB-\n4,BBB\n2,BBB+\n").classes == ["BBB", "BBB+", "BBB-"]
    assert table("p,class\n4,-\n").bind(takes(1), {"classes": ["+", "-"]}).labels.tolist() == [1]


def test_a_word_among_numbered_classes_is_a_slip_unless_it_is_named(table):
    text = "p,label\n1,0\n2,1\n3,l\n5,0\n"
    with pytest.raises(ValueError, match="row 4, column 'label': 'l' stands among labels that are numbers"):
        table(text).bind(takes(1), {})
    assert table(text, classes=[0, 1, "l"]).labels.tolist() == [0, 1, 2, 0]


def test_total_is_a_class_where_several_rows_have_it(table):
    assert table("p,eclipse\n1,total\n2,partial\n3,total\n").labels.tolist() == [1, 0, 1]


def test_sums_under_any_name_are_no_example(table):
    with pytest.raises(ValueError, match="row 6: it holds the sums of the rows above"):
        table("day,p,y\nMo,1,2\nDi,5,1\nMi,2,8\nDo,4,3\nGesamt,12,14\n").bind(takes(1), {})


def test_identifiers_are_not_taken_for_labels(table):
    rows = "".join(f"t{row},2024-03-{row + 1:02},{row % 5},{'ab'[row % 2]}\n" for row in range(12))
    assert table("id,date,p,kind\n" + rows).bind(takes(1), {}).classes == ["a", "b"]


def test_a_note_with_a_number_may_be_as_wide_as_the_table(table):
    assert table("Rate,100\nheight,label\n1.5,0\n2.5,1\n").columns == ["height"]
