import socket
import subprocess
import zipfile

import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from programs import program

from memplane.memory.files import docx, pandoc
from memplane.memory.files.errors import UnreadableFile
from memplane.memory.files.reading import read
from memplane.memory.passages import split

PAGE = """<html><head><title>Shop</title><style>p {color: red}</style></head><body><script>track()</script>
<nav><ul><li><a href="/">Home</a></li></ul></nav><h1>Fees</h1><p>Refunds take <b>nine</b>&nbsp;days.</p>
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
    assert found[0] == "Handbook 2024, page 1" and len(found) == 4
    assert found[2] == "# Parcels\nThis is the rule of the shop.\n\nSum: 31"


def test_a_pdf_keeps_what_only_resembles_page_numbers_and_contents(tmp_path):
    with PdfPages(tmp_path / "a.pdf") as pdf:
        for number, line in enumerate(["Soup ........ 5 euros", "Soup ........ 1"], 1):
            figure = Figure(figsize=(8, 11))
            figure.text(0.1, 0.96, f"Acme invoice {4410 + number}")
            figure.text(0.1, 0.93, f"Order {number}")
            figure.text(0.1, 0.8, "Soup", size=18)
            figure.text(0.1, 0.7, line)
            figure.text(0.1, 0.05, "Pay to DE89 3704")
            pdf.savefig(figure)
    text = read(tmp_path / "a.pdf").text
    assert [text.count(each) for each in ("4411", "4412", "Order 2", "DE89", "5 euros", "Soup .")] == [1] * 6


@pytest.mark.parametrize(
    ("name", "content", "kept"),
    [
        (
            "a.html",
            '<main><ul><li><a href="/v">Acme</a></ul><figure><img src=a><p>Inside</p></figure></main><p>Outside</p>',
            ["Acme", "Inside", "Outside"],
        ),
        (
            "a.rst",
            ":Owner: Ada\n\n.. py:function:: spam(eggs, *a, **k)\n\n   Does.\n\n::\n\n  .. c:macro:: X\n",
            ["Ada", "spam(eggs, *a, **k)", ".. c:macro:: X"],
        ),
    ],
)
def test_markup_keeps_its_words(tmp_path, name, content, kept):
    program("pandoc")
    (tmp_path / name).write_text(content)
    text = read(tmp_path / name).text
    assert [each for each in kept if each in text] == kept


def test_a_docx_keeps_its_front_matter_fields_boxes_and_footer(tmp_path):
    program("pandoc")
    source = b"---\ntitle: T\nsubtitle: Sub\nauthor: Ada\ndate: May\nabstract: Short\n---\nBody"
    subprocess.run(["pandoc", "-o", tmp_path / "plain.docx"], input=source, check=True)
    words = "<w:r><w:t>{}</w:t></w:r>".format
    box = f"<w:txbxContent><w:p>{words('Boxed')}</w:p></w:txbxContent>"
    box = f"<w:pict><v:shape><v:textbox>{box}</v:textbox></v:shape></w:pict>"
    added = f'<w:p>{words("Total:")}<w:fldSimple w:instr="x">{words(42)}</w:fldSimple></w:p><w:p><w:r>{box}</w:r></w:p>'
    with zipfile.ZipFile(tmp_path / "plain.docx") as plain, zipfile.ZipFile(tmp_path / "a.docx", "w") as archive:
        for name in plain.namelist():
            archive.writestr(name, plain.read(name).replace(b"</w:body>", f"{added}</w:body>".encode()))
        archive.writestr("word/footer1.xml", f"<w:ftr><w:p>{words('DE89')}</w:p></w:ftr>")
    text = read(tmp_path / "a.docx").text
    assert [text.count(each) for each in ("Subtitle: Sub", "Ada", "May", "Short", "Total:42", "Boxed", "DE89")] == [
        1
    ] * 7


@pytest.mark.parametrize("last", ["Cy,x", 'Cy,"a b"'])
def test_a_quote_that_swallows_rows_is_refused(tmp_path, last):
    with pytest.raises(UnreadableFile, match="quote in line 4"):
        passages(tmp_path / "a.csv", f'name,note\nAl,"two\nlines"\nAnn,"5 inch\nBob,x\n{last}\n')


@pytest.mark.parametrize("name", ["a.csv", "a.html"])
@pytest.mark.parametrize(("first", "is_header"), [("Ann,555-1,Paris", False), ("Name,2024,Town", True)])
def test_a_first_row_of_data_names_no_columns(tmp_path, name, first, is_header):
    content = f"{first}\nBob,555-2,Rome"
    if name == "a.html":
        program("pandoc")
        cells = content.replace(",", "</td><td>").replace("\n", "</td></tr><tr><td>")
        content = f"<table><tr><td>{cells}</td></tr></table>"
    found = passages(tmp_path / name, content)
    assert (": Bob" in found[-1].body) == is_header and len(found) == 2 - is_header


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
    monkeypatch.setattr(docx, "MAX_UNPACKED_BYTES", 1 << 20)
    monkeypatch.setattr(pandoc, "MAX_HEAP_MIB", 24)
    with zipfile.ZipFile(tmp_path / "a.docx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", b" " * (2 << 20))
    with pytest.raises(UnreadableFile, match="unpacks to more than 1 MiB"):
        read(tmp_path / "a.docx")
    with pytest.raises(UnreadableFile, match="more than 24 MiB"):
        passages(tmp_path / "a.html", "<p>a b</p>" * 100_000)
