import re

import pytest

from tests.support.processes import ROOT


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("ops", r"\d+\.\d+ \d\.\d+"),
        ("alignment", r"loss 0\.693, margin -?0\.0"),
        ("attention", r"True 0\.0"),
        ("experts", r"\(10, 64\)\n448\.0"),
        ("int8", r"relative error 0\.0[01]"),
        ("quantization", "quantised 14 layers"),
        ("kda", "decoding equals one pass"),
        ("backends", "runs on the torch backend"),
    ],
)
def test_examples_run(page, printed, capsys):
    for example in re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text("utf-8"), flags=re.S):
        exec(example, {})
    assert re.search(printed, capsys.readouterr().out)


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), flags=re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (
                page.name,
                anchor,
            )
