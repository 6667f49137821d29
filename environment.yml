name: viceroy
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  # Build
  - gxx=15
  - sysroot_linux-64=2.28
  - cmake
  - ninja
  - ccache
  - mold
  - pkg-config
  - scikit-build-core
  - pybind11
  # Native libraries
  - xeus=6
  - xeus-zmq=4
  - xeus-python=0.18
  - zeromq
  - cppzmq
  - nlohmann_json
  - elfutils
  - zstd
  - xxhash
  - rdma-core
  # Python, at run time
  - cloudpickle
  - typer
  - rich
  - jinja2
  - opentelemetry-api
  # Notebooks
  - pytorch=2.13.*=cpu*
  - numpy
  - matplotlib-base
  - ipywidgets
  - tqdm
  - jupyterlab
  - nbclient
  # Tests and linters
  - gtest
  - pytest
  - pytest-timeout
  - pytest-xdist
  - hypothesis
  - jupyter_kernel_test
  - jsonschema
  - psutil
  - ruff
  - mypy
  - clang-tools=22.1.0
  - clangxx=22.1.0
  - compiler-rt=22
