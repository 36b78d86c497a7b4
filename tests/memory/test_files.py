import socket
import subprocess
import zipfile

import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from programs import program

from memplane.memory.files import pandoc
from memplane.memory.files.errors import UnreadableFile
from memplane.memory.files.reading import read
from memplane.memory.passages import split

PAGE = """<html><head><title>Shop</title><style>p {color: red}</style></head><body><script>track()</script>
<ul><li><a href="/">Home</a></li></ul><h1>Fees</h1><p>Refunds take <b>nine</b>&nbsp;days.</p>
<table><thead><tr><th>Plan</th><th>Term</th><th>Price</th></tr></thead>
<tr><td rowspan="2">Pro</td><td>month</td><td>5</td></tr><tr><td>year</td><td>50</td></tr></table></body></html>"""
REST = """Fees
====

Refunds take **nine** days.

==== ===== =====
Plan Term  Price
==== ===== =====
Pro  month 5
Pro  year  50
==== ===== =====
"""
ROWS = ["Plan: Pro; Term: month; Price: 5", "Plan: Pro; Term: year; Price: 50"]


def passages(path, content=None):
    if content is not None:
        path.write_bytes(content.encode())
    return split(read(path).text)


@pytest.mark.parametrize("name", ["a.HTML", "a.rst", "a.docx"])
def test_markup_becomes_headings_words_and_rows(tmp_path, name):
    program("pandoc")
    if name == "a.docx":
        page = PAGE.replace("<title>Shop</title>", "").replace('<a href="/">Home</a>', "")
        subprocess.run(["pandoc", "-fhtml", "-o", tmp_path / name], input=page.encode(), check=True)
    found = passages(tmp_path / name, {"a.HTML": PAGE, "a.rst": "\ufeff" + REST.replace("\n", "\r")}.get(name))
    assert [each.body for each in found] == [f"Refunds take nine days.\n{row}" for row in ROWS]
    assert all(each.headings.endswith("# Fees\n") for each in found)


@pytest.mark.parametrize(
    "content",
    [
        "Plan,Term,Price\nPro,month,5\nPro,year,50",
        '\ufeffsep=;\r\nPlan;Term;Price;\r\n;;;\r\n"Pro";month;5;\r\n\r\nPro; year ;50;\r\n',
        "Plan\tTerm\tPrice\rPro\tmonth\t5\rPro\tyear\t50\r",
    ],
)
def test_each_row_of_a_csv_has_the_names_of_its_columns(tmp_path, content):
    assert [each.text for each in passages(tmp_path / "fees.csv", content)] == [f"# fees.csv\n{row}" for row in ROWS]


def test_rows_above_the_header_of_a_csv_introduce_it(tmp_path):
    found = passages(tmp_path / "a.csv", "Fees,,,\nAuthor,Bo,,\n,Plan,Term,Price\n,Pro,month,5\n" + "1,a,b,c\n" * 2)
    assert [each.body for each in found[:2]] == ["Fees", f"Author Bo\n{ROWS[0]}"]


def test_source_stays_code(tmp_path):
    source = '# A comment.\n\ndef f():\n    """```\n```"""'
    assert [each.text for each in passages(tmp_path / "a.py", source)] == [f"# a.py\n````\n{source}\n````"]


def test_a_pdf_keeps_its_headings_and_loses_its_running_lines(tmp_path):
    with PdfPages(tmp_path / "a.pdf") as pdf:
        for number, (heading, total) in enumerate([("Refunds", 7), ("Parcels", 31), ("Returns", 12)], 1):
            figure = Figure(figsize=(8, 11))
            figure.text(0.1, 0.96, f"Handbook 2024, page {number}")
            figure.text(0.1, 0.8, heading, size=18)
            figure.text(0.1, 0.7, "This is the rule of the shop.")
            figure.text(0.1, 0.05, f"Sum: {total}")
            pdf.savefig(figure)
    found = [each.text for each in passages(tmp_path / "a.pdf")]
    assert found[1] == "# Parcels\nThis is the rule of the shop.\n\nSum: 31" and len(found) == 3


def test_a_document_brings_in_no_other_file_and_no_address(tmp_path):
    program("pandoc")
    (tmp_path / "secret").write_text("zanzibar")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/"
        page = passages(tmp_path / "a.html", f'<p>Hello.</p><iframe src="{url}"></iframe><img src="{url}">')
        rest = passages(tmp_path / "a.rst", f"Hello.\n\n.. include:: {tmp_path / 'secret'}\n")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert [each.text for each in (*page, *rest)] == ["Hello."] * 2


def test_a_file_that_swells_as_it_is_read_is_refused(tmp_path, monkeypatch):
    program("pandoc")
    monkeypatch.setattr(pandoc, "MAX_UNPACKED_BYTES", 1 << 20)
    monkeypatch.setattr(pandoc, "MAX_HEAP_MIB", 24)
    with zipfile.ZipFile(tmp_path / "a.docx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", b" " * (2 << 20))
    with pytest.raises(UnreadableFile, match="unpacks to more than 1 MiB"):
        read(tmp_path / "a.docx")
    with pytest.raises(UnreadableFile, match="more than 24 MiB"):
        passages(tmp_path / "a.html", "<p>a b</p>" * 100_000)
