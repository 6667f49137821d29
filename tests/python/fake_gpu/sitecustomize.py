"""Linked into a folder on PYTHONPATH, it installs the stand-in when torch has been imported."""

import functools
import importlib.machinery
import os
import sys

# Viceroy may wrap these as soon as their module is imported, and the stand-in must get beneath it.
_TAPPED = {
    "torch.cuda": "is_available device_count current_device get_device_name mem_get_info "
    "max_memory_allocated is_bf16_supported get_device_capability get_device_properties",
    "torch.accelerator": "is_available current_accelerator",
}


class _AfterTorch:
    def find_spec(self, name, path=None, target=None):
        if name == "fake_gpu":  # From this folder, where its frames count as a library's.
            return importlib.machinery.PathFinder.find_spec(name, [__file__.rpartition("/")[0]])
        if name not in ("torch", *_TAPPED) or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            if name in _TAPPED:
                module.fake_slots = {
                    each: functools.partial(getattr(module, each)) for each in _TAPPED[name].split()
                }
                vars(module).update(module.fake_slots)
            elif "fake_gpu" not in sys.modules:
                importlib.import_module("fake_gpu").install()
            else:
                raise ImportError("import torch before fake_gpu")

        spec.loader.exec_module = execute_and_install
        return spec


sys.meta_path.insert(0, _AfterTorch())
