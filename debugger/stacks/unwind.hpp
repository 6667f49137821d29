#pragma once
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "stacks/hold.hpp"
#include "stacks/memory.hpp"
#include "stacks/stack.hpp"

namespace viceroy::stacks {
/// All that unwinding needs of a thread, so that the thread can run on meanwhile.
struct NativeSnapshot {
  Registers registers;
  std::string stack;  // From the stack pointer up.

  /// `outermost` is the highest address known to be on the stack, or 0.
  static NativeSnapshot take(Memory& memory, Registers registers, Address outermost);
};

struct NativeFrame {
  Frame frame;
  Address stack_pointer = 0;
  bool interpreter = false;  // In the program or library that holds CPython.
};

/// Unwinds with libdw. It keeps the libraries and names that it has read, for the next process;
/// threads may share one.
class Unwinder {
 public:
  Unwinder();
  ~Unwinder();

  /// Each thread's frames, outermost first. `in_interpreter` is any address in CPython, or 0.
  std::vector<std::vector<NativeFrame>> unwind(pid_t pid, std::span<const NativeSnapshot> threads,
                                               Address in_interpreter);

 private:
  struct Session;
  std::unique_ptr<Session> session_;
};
}  // namespace viceroy::stacks
