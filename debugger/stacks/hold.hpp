#pragma once
#include <sys/types.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

namespace viceroy::stacks {
/// A thread's registers, by their DWARF numbers.
struct Registers {
  std::vector<std::uint64_t> values;
  std::uint64_t pc = 0;
  unsigned stack_pointer = 0;  // Which of `values` it is.
};

/// A thread of another process, kept by ptrace from running any more of its code.
class Hold {
 public:
  /// Calls `use` with thread `tid` held, or returns false if it cannot be: it is gone, a debugger
  /// has it, or ptrace is forbidden.
  ///
  /// `use` runs on a thread of its own, whose end frees even a thread that never came to a stop.
  /// The kernel does the same if this process dies.
  static bool during(pid_t tid, const std::function<void(const Hold&)>& use);

  /// Waits for the thread to come to a stop, which needs a CPU and an end to any uninterruptible
  /// system call. Its memory can be read without that.
  std::optional<Registers> registers(std::chrono::microseconds patience) const;

 private:
  explicit Hold(pid_t tid) : tid_(tid) {}
  void release() const;

  pid_t tid_;
};
}  // namespace viceroy::stacks
