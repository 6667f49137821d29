import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_readmes_example_runs(run_script):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    done = run_script(example)
    assert (done.returncode, done.stdout) == (0, "rank 3: 7\n"), done.stderr


def test_links_between_pages_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [
        (page, link)
        for page in pages
        for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    ]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
