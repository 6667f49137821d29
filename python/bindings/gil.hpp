#pragma once
#include <Python.h>
#include <unistd.h>

#if PY_MINOR_VERSION >= 13  // Still exported, but declared only in an internal header.
extern "C" PyAPI_FUNC(int) _PyOS_IsMainThread();
#endif

namespace viceroy::bindings {
/// Releases the GIL for a scope. Unlike pybind11's, it is safe in a daemon thread at exit, where
/// Python ends a thread that asks for the GIL by unwinding it: here that thread just stays put.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) ::pause();
    }
  }

 private:
  PyThreadState* state_;
};
}  // namespace viceroy::bindings
