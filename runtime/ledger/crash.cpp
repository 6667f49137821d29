#include "ledger/crash.hpp"

#include <execinfo.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <memory>
#include <span>
#include <string_view>

namespace viceroy::ledger {
namespace {
constexpr std::array kFatal{SIGSEGV, SIGBUS, SIGABRT, SIGFPE, SIGILL};

int crash_file = -1;
pid_t owner = 0;
std::array<struct sigaction, NSIG> previous;

void say(std::string_view text) {
  [[maybe_unused]] const ssize_t written = ::write(crash_file, text.data(), text.size());
}

void on_fatal(int signal) {
  ::sigaction(signal, &previous.at(static_cast<std::size_t>(signal)), nullptr);
  if (::getpid() == owner) {
    constexpr int own = 2;  // This handler, and the kernel's return path.
    std::array<void*, 48> frames{};
    const int count = ::backtrace(frames.data(), frames.size());
    say("Native frames:\n");
    if (count > own)
      ::backtrace_symbols_fd(std::span(frames).subspan(own).data(), count - own, crash_file);
    say("End of native frames\n");
  }
  ::raise(signal);
}

class SignalStack {
 public:
  SignalStack() {
    const stack_t stack{.ss_sp = memory_.get(), .ss_size = kSize};
    ::sigaltstack(&stack, nullptr);
  }
  SignalStack(const SignalStack&) = delete;
  SignalStack& operator=(const SignalStack&) = delete;
  ~SignalStack() {
    const stack_t none{.ss_flags = SS_DISABLE};
    ::sigaltstack(&none, nullptr);
  }

 private:
  static constexpr std::size_t kSize = 128 << 10;  // Untouched, so not resident, until a crash.
  std::unique_ptr<char[]> memory_ = std::make_unique_for_overwrite<char[]>(kSize);
};
}  // namespace

void write_frames_on_crash(int fd) {
  crash_file = fd;
  owner = ::getpid();
  void* frame = nullptr;
  ::backtrace(&frame, 1);  // Its first call loads the unwinder, which a handler must not do.
  struct sigaction action{};
  action.sa_handler = on_fatal;
  action.sa_flags = SA_ONSTACK | SA_NODEFER;
  for (const int signal : kFatal)
    ::sigaction(signal, &action, &previous.at(static_cast<std::size_t>(signal)));
}

void reserve_signal_stack() { thread_local const SignalStack stack; }
}  // namespace viceroy::ledger
