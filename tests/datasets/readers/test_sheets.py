import datetime

import pytest
from openpyxl import Workbook
from openpyxl.styles import Font

from hpo.core.errors import InputError
from hpo.datasets.readers.sheets import as_csv
from tests.support.layouts import in_splits, read, write


@pytest.fixture
def sheet(tmp_path):
    write(tmp_path, "{n}.png")
    sheet = Workbook().active
    for row in (["Animals"], ["file", "label"], *([f"{n}.png", ("fox", "owl")[n // 4]] for n in range(8))):
        sheet.append(row)
    return sheet


def saved(sheet, folder):
    sheet.parent.save(folder / "labels.xlsx")
    return folder / "labels.xlsx"


def test_each_row_of_a_merged_cell_has_its_value(sheet, tmp_path):
    for cells in ("A1:B1", "B3:B6", "B7:B12"):
        sheet.merge_cells(cells)
    assert read(saved(sheet, tmp_path)) == (in_splits("train"), "")


def test_a_far_cell_costs_nothing_and_is_named_if_it_has_content(sheet, tmp_path):
    plain = as_csv(saved(sheet, tmp_path), None)
    sheet["XFD20000"], sheet["XFD1048576"].font = " ", Font(bold=True)
    sheet.parent.create_sheet("Blank")["A1"] = " "
    assert as_csv(saved(sheet, tmp_path), None) == plain
    sheet["XFD20000"] = "x"
    with pytest.raises(InputError, match=r"labels\.xlsx:20000: the path is empty"):
        read(saved(sheet, tmp_path))


def test_cells_keep_their_places_and_read_as_they_were_typed(tmp_path):
    sheet = Workbook().active
    sheet.append([])
    sheet.append([None, "007", 2.0, 2.5, True, "#N/A", datetime.datetime(2024, 2, 1), 0, "NA"])
    assert as_csv(saved(sheet, tmp_path), None) == "\n,007,2,2.5,True,,2024-02-01 00:00:00,0,NA\n"


def test_sheets_that_are_named_for_splits_are_one_table(tmp_path):
    book = Workbook()
    for name, numbers in {"Train": range(6), "Test": (6, 7)}.items():
        sheet = book.create_sheet(name)
        for row in (["file", "label"], [], *([f"{n}.png", ("fox", "owl")[n % 2]] for n in numbers)):
            sheet.append(row)
    assert read(saved(sheet, write(tmp_path, "{n}.png")))[0] == in_splits("train", each=3) | in_splits("test", each=1)
