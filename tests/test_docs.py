import re

import pytest

from tests.support.processes import ROOT


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("ops", r"\d+\.\d+ \d\.\d+"),
        ("int8", r"relative error 0\.0[01]"),
        ("kda", "decoding equals one pass"),
        ("backends", "runs on the torch backend"),
    ],
)
def test_examples_run(page, printed, capsys):
    for example in re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text("utf-8"), flags=re.S):
        exec(example, {})
    assert re.search(printed, capsys.readouterr().out)
