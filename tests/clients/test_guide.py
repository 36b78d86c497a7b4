from pathlib import Path

import pytest
from guide import code_blocks

pytestmark = pytest.mark.clients


@pytest.mark.parametrize(("language", "suffix"), [("sh", "sh"), ("python", "py"), ("js", "mjs")])
def test_each_line_of_the_guide_is_one_that_the_tests_run(language, suffix):
    programs = Path(__file__).with_name("programs").glob(f"*.{suffix}")
    run = {line.strip() for program in programs for line in program.read_text().splitlines()}
    shown = {line.strip() for block in code_blocks("agent.md", language) for line in block.splitlines() if line}
    assert shown
    assert shown <= run
