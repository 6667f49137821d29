#pragma once
#include <string>

#include "os/fd.hpp"

namespace viceroy::kernel {
/// Turns a descriptor into a pipe for as long as it lives, to get what native code and child
/// processes write there.
class Capture {
 public:
  explicit Capture(int descriptor);
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture();

  /// Readable when there is something to `read`.
  int pipe() const { return pipe_.get(); }
  /// What the pipe holds, less a last character whose other bytes are yet to come. Never waits.
  std::string read();

 private:
  int descriptor_;
  os::Fd original_;
  os::Fd pipe_;
  os::Fd writer_;  // Keeps the pipe from ending if the user closes the descriptor.
  std::string unfinished_;
};
}  // namespace viceroy::kernel
