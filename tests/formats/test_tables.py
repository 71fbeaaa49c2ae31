import pytest

from tidelane.formats.tables import parse_table, read_table
from tidelane.model.errors import Refused

MONDAY = 1715558400  # 2024-05-13 00:00 UTC

SAME = {
    "plain": "time,requests\n2024-05-13 00:00:00,1200.5\n2024-05-13 13:00:00,7\n",
    "german": "Time;Requests\n13.05.2024 00:00;1.200,5\n13.05.2024 13:00;7\n",
    "french": "TIME;REQUESTS\n13/05/2024 00:00;1\u00a0200,5\n13/05/2024 13:00;7\n",
    "american": 'time,requests\n5/13/2024 12:00 AM,"1,200.5"\n5/13/2024 1:00 PM,7\n',
    "month names": "time\trequests\n13 May 2024 00:00\t1200.5\nMay 13, 2024 13:00\t7\n",
    "zones": "time,requests\n2024-05-13T02:00:00+02:00,1200.5\n13 May 2024 14:00 GMT+0100,7\n",
    "grafana": 'sep=,\n"Time","Requests"\n1715558400000,1.2005 K\n1715605200000,7 req/s\n',
    "report": "Traffic of chat,\nExported,2024-06-01\n\ntime,requests,\n[UTC],[1/s],\n"
    "2024-05-13,1200.5,\n,,\n2024-05-13 13:00,7,\nTotal,1207.5,\n",
    "bars": "requests | time\n1200.5 | 1715558400\n7 | 1715605200\n",
}


@pytest.mark.parametrize("known", [(), ("time", "requests")])
@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_every_spelling_of_a_table_reads_the_same(text, known):
    table = parse_table(text, "t.csv", known)

    assert table.need("time").times_s() == pytest.approx([MONDAY, MONDAY + 13 * 3600], abs=1e-3)
    assert table.need("requests").numbers() == pytest.approx([1200.5, 7])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_encodings_and_line_ends_do_not_matter(tmp_path, encoding):
    (path := tmp_path / "t.csv").write_bytes("Job Name;GPUs\r\ncafé;8\r\n".encode(encoding))

    table = read_table(path, 1000, ["job_name", "gpus"])

    assert [(c.name, c.cells) for c in table.columns] == [("job_name", ["café"]), ("gpus", ["8"])]


@pytest.mark.parametrize("text", ["0,5\n60,7\n", "Traffic\n0 5\n60   7\n", "0;5,0\n60;7,0\n"])
def test_a_table_needs_no_header(text):
    assert [c.numbers() for c in parse_table(text, "t.csv").columns] == [[0, 60], [5, 7]]


def test_a_spreadsheets_day_numbers_are_dates():
    table = parse_table("date,n\n45425,1\n45425.5,2\n", "t.csv")

    assert table.need("date").times_s() == [MONDAY, MONDAY + 43200]


@pytest.mark.parametrize(
    ("rows", "complaint"),
    [
        ("01/02/2024;1", 't.csv:2: time: "01/02/2024" may have the day or the month first'),
        ("13/02/2024;1\n02/14/2024;1", "t.csv:3: time: .* put the day in different places"),
        ("2024-02-30;1", 't.csv:2: time: "2024-02-30" is not a date'),
        ("45425.5;1", "seconds or a spreadsheet's days"),
        ("0;1,234", 't.csv:2: n: "1,234" may be 1234 or 1.234'),
        ("0;1,5\n1;2.5", 't.csv:3: n: "2.5" does not use ","'),
        ("0;1\n\n1;#DIV/0!", 't.csv:4: n: "#DIV/0!" is not a number'),
        ("0;1\n1;", "t.csv:3: n: it has no value"),
        ("0;1\n1;2;3", "t.csv:3: this row has 3 cells, not 2"),
        ("", "no rows of data"),
    ],
)
def test_what_has_two_readings_or_none_is_refused_with_its_line(rows, complaint):
    def read():
        table = parse_table(f"time;n\n{rows}\n", "t.csv", ["time", "n"])
        return table.need("time").times_s(), table.need("n").numbers()

    with pytest.raises(Refused, match=complaint):
        read()


@pytest.mark.parametrize("above", ["", "Traffic\n", "time,n\n" + "0,1\n" * 20_000], ids=len)
def test_a_row_of_too_many_cells_is_refused_wherever_it_stands(above):
    line = above.count("\n") + 1

    with pytest.raises(Refused, match=f"t.csv:{line}: it is above the limit of 1000 columns"):
        parse_table(above + ",".join(["1"] * 1001), "t.csv")


def test_the_widest_table_is_read_and_quoted_separators_do_not_count():
    names = ['"' + "a," * 1000 + '"', *(f"c{n}" for n in range(999))]
    text = ",".join(names) + "\n" + ",".join(["1"] * 1000)

    assert len(parse_table(text, "t.csv").columns) == 1000
