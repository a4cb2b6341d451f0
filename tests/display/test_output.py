import csv
import io

from hpo.display.output import print_csv


def test_no_line_break_in_a_name_starts_a_row_or_lets_a_formula_through(capsys):
    names = ["a\r=1+1.png", "b\n=1+1.png", "c\r\n@x", "\r=1+1", "plain.png"]
    print_csv({"path": name, "=\rloss": -0.5} for name in names)
    text = capsys.readouterr().out
    header, *rows = csv.reader(io.StringIO(text, newline=""))
    assert header == ["path", "'=\rloss"]
    assert rows == [[name, "-0.5"] for name in (*names[:3], "'\r=1+1", "plain.png")]
    assert text.endswith("\nplain.png,-0.5\n")
