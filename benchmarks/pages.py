"""A result's requests as Parquet, and the result as one HTML page that needs no other file."""

import base64
import io
from html import escape
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from memplane.benchmarks.result import Result

FORMAT_VERSION = 1
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 960px; margin: 2em auto; padding: 0 1em; color: #1c1c1c }
img { width: 100% } table { border-collapse: collapse } td, th { padding: 2px 12px; border-bottom: 1px solid #ddd }
th { text-align: left; font: 14px monospace } td { text-align: right; font-variant-numeric: tabular-nums }
"""


def write_parquet(result: Result, path: Path) -> None:
    metadata = {"memplane_bench_format": str(FORMAT_VERSION), "memplane_result": result.to_json()}
    pq.write_table(pa.Table.from_pylist(result.requests).replace_schema_metadata(metadata), path)


def write_html(result: Result, path: Path) -> None:
    images = []
    for number, draw in enumerate([result.draw, *result.details], 1):
        image = io.BytesIO()
        result.plot(image, draw)
        images.append(
            f'<img alt="Plot {number}" src="data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}">'
        )
    rows = "".join(f"<tr><th>{escape(name)}<td>{value}" for name, value in result.table())
    path.write_text(
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>memplane bench {result.name}</title>'
        f"<style>{_STYLE}</style><h1>memplane bench {result.name}</h1><p>{escape(result.hardware)}"
        f"<p>{escape(result.method)}</p>{images[0]}<table>{rows}</table>{''.join(images[1:])}</html>",
        encoding="utf-8",
    )
