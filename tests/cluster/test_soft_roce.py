import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("soft_roce.py")


@pytest.mark.timeout(1200)
def test_the_verbs_suites_pass_on_the_kernels_own_device():
    if reason := runpy.run_path(SCRIPT)["missing"]():
        pytest.skip(reason)
    done = subprocess.run([sys.executable, SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\d+ passed", done.stdout) and "skipped" not in done.stdout, done.stdout
