"""Jupyter's own test suite for kernels, which also checks each message against its schema."""

import os
import tempfile
from unittest import mock

import jupyter_kernel_test


class Conformance(jupyter_kernel_test.KernelTests):
    kernel_name = "viceroy"
    language_name = "python"
    file_extension = ".py"
    code_hello_world = "print('hello, world')"
    code_stderr = "import sys; print('warning', file=sys.stderr)"
    completion_samples = [{"text": "zi", "matches": {"zip"}}]
    complete_code_samples = ["1", "print('a')", "def f(x):\n  return x * 2\n\n\n"]
    incomplete_code_samples = ["print('''a", "def f(x):\n  x * 2"]
    invalid_code_samples = ["import = 7q"]
    code_page_something = "zip?"
    code_generate_error = "raise ValueError"
    code_execute_result = [{"code": "1 + 2 + 3", "result": "6"}]
    code_display_data = [
        {"code": "from IPython.display import HTML; display(HTML('<b>a</b>'))", "mime": "text/html"}
    ]
    code_history_pattern = "1 ? 2*"
    supported_history_operations = ("tail", "range", "search")
    code_inspect_sample = "zip"
    code_clear_output = "from IPython.display import clear_output; clear_output()"

    @classmethod
    def setUpClass(cls):
        profile = cls.enterClassContext(tempfile.TemporaryDirectory())
        with mock.patch.dict(os.environ, IPYTHONDIR=profile):
            super().setUpClass()


class Welcome(jupyter_kernel_test.IopubWelcomeTests):
    kernel_name = "viceroy"
    support_iopub_welcome = True
