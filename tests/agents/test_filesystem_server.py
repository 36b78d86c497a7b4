"""The gate before MCP's reference filesystem server, which `make setup-tools` installs."""

from pathlib import Path

import pytest
from programs import program

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
SERVER = Path(__file__).parents[2] / "build/tools/node_modules/.bin/mcp-server-filesystem"
WRITE = {"tool": "shop.write_file", "arguments": {"path": {"under": "data/out"}, "content": {"type": "string"}}}


async def test_no_spelling_of_a_path_writes_outside_the_scope(shop):
    data = shop.folder / "data"
    for name in ("out", "data/out"):
        (data / name).mkdir(parents=True)
    (data / "secret").write_text("kept")
    (data / "out/link").symlink_to("../secret")
    await shop.start(allow=[WRITE], command=[program(str(SERVER)), str(data)], read_only=[], idempotency_keys={})
    outside = ["data/out/x.txt", "out/x.txt", *(f"{data}/out/{name}" for name in ("../x", "link", "link ", 'link"'))]

    workflow = await shop.run(
        *(("write_file", {"path": path, "content": "new"}) for path in [*outside, f"{data}/out/y"])
    )

    assert [action.status for action in workflow.actions] == ["denied"] * len(outside) + ["executed"]
    assert [path for path in data.rglob("*") if path.is_file() and path.read_text() == "new"] == [data / "out/y"]
