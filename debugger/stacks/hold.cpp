#include "stacks/hold.hpp"

#include <elf.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/user.h>

#include <algorithm>
#include <csignal>
#include <future>
#include <thread>

namespace viceroy::stacks {
namespace {
Registers by_dwarf_number(const user_regs_struct& r) {
#if defined(__x86_64__)
  return {{r.rax, r.rdx, r.rcx, r.rbx, r.rsi, r.rdi, r.rbp, r.rsp, r.r8, r.r9, r.r10, r.r11, r.r12,
           r.r13, r.r14, r.r15, r.rip},
          r.rip,
          7};
#elif defined(__aarch64__)
  Registers registers{{std::begin(r.regs), std::end(r.regs)}, r.pc, 31};
  registers.values.push_back(r.sp);
  return registers;
#else
#error "Registers are not described for this processor"
#endif
}
}  // namespace

bool Hold::during(pid_t tid, const std::function<void(const Hold&)>& use) {
  return std::async(std::launch::async,
                    [&] {
                      if (ptrace(PTRACE_SEIZE, tid, nullptr, nullptr) < 0) return false;
                      if (ptrace(PTRACE_INTERRUPT, tid, nullptr, nullptr) < 0) return false;
                      const Hold hold(tid);
                      try {
                        use(hold);
                      } catch (...) {
                        hold.release();
                        throw;
                      }
                      hold.release();
                      return true;
                    })
      .get();
}

std::optional<Registers> Hold::registers(std::chrono::microseconds patience) const {
  // Asks until it succeeds, since waitpid could take an exit from the process's parent.
  const auto deadline = std::chrono::steady_clock::now() + patience;
  for (std::chrono::microseconds pause{10};; pause = std::min(pause * 2, patience / 16)) {
    user_regs_struct registers{};
    iovec into{&registers, sizeof registers};
    if (ptrace(PTRACE_GETREGSET, tid_, NT_PRSTATUS, &into) == 0) return by_dwarf_number(registers);
    if (std::chrono::steady_clock::now() >= deadline) return std::nullopt;
    std::this_thread::sleep_for(pause);
  }
}

void Hold::release() const {
  // If it stopped for a signal that came first, the signal must still be delivered.
  siginfo_t cause{};
  if (ptrace(PTRACE_GETSIGINFO, tid_, nullptr, &cause) < 0) return;
  const long signal = cause.si_code >> 8 == PTRACE_EVENT_STOP ? 0 : cause.si_signo;
  ptrace(PTRACE_DETACH, tid_, nullptr, signal);
}
}  // namespace viceroy::stacks
