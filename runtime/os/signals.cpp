#include "os/signals.hpp"

#include <sys/signalfd.h>
#include <unistd.h>

#include <csignal>

#include "os/error.hpp"

namespace viceroy::os {
namespace {
Fd take(std::initializer_list<int> signals) {
  sigset_t set;
  ::sigemptyset(&set);
  for (const int signal : signals) {
    // Children of a process that ignores SIGCHLD leave no status. Under `nohup`, SIGHUP stays so.
    if (signal == SIGCHLD) ::signal(signal, SIG_DFL);
    struct sigaction present{};
    ::sigaction(signal, nullptr, &present);
    if (signal != SIGHUP || present.sa_handler != SIG_IGN) ::sigaddset(&set, signal);
  }
  ::pthread_sigmask(SIG_BLOCK, &set, nullptr);
  return Fd(check(::signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK), "signalfd"));
}
}  // namespace

Signals::Signals(EventLoop& loop, std::initializer_list<int> signals,
                 std::function<void(int)> callback)
    : fd_(take(signals)), watch_(loop, fd_.get(), [this, callback = std::move(callback)] {
        for (signalfd_siginfo info{}; ::read(fd_.get(), &info, sizeof info) > 0;)
          callback(static_cast<int>(info.ssi_signo));
      }) {}
}  // namespace viceroy::os
