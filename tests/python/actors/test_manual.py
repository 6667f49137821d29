import re
from pathlib import Path


def test_the_examples_in_the_manual_run(run_script):
    manual = (Path(__file__).parents[3] / "docs" / "actors.md").read_text()
    examples = "".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL))
    done = run_script(examples + "print(counters.sizes)")
    assert (done.returncode, done.stdout) == (0, "{'gpus': 4}\n"), done.stderr
