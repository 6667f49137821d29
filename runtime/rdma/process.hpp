#pragma once
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <memory>
#include <thread>
#include <utility>

namespace viceroy::rdma {
/// A named thread that takes no signals, which are Python's to handle.
template <typename Function>
std::jthread start_thread(const char* name, Function run) {
  return std::jthread([name, run = std::move(run)]() mutable {
    sigset_t all;
    ::sigfillset(&all);
    for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) ::sigdelset(&all, fault);
    ::pthread_sigmask(SIG_SETMASK, &all, nullptr);
    ::pthread_setname_np(::pthread_self(), name);
    run();
  });
}

/// The one `State` of this process. It is never destroyed, since threads use it during exit. The
/// child of a fork gets a new one: it must not touch its parent's locks or devices.
template <typename State>
State& per_process() {
  struct Owned {
    pid_t pid = ::getpid();
    State state;
  };
  static std::atomic<Owned*> current = nullptr;
  Owned* seen = current;
  if (seen != nullptr && seen->pid == ::getpid()) return seen->state;
  auto fresh = std::make_unique<Owned>();
  return current.compare_exchange_strong(seen, fresh.get()) ? fresh.release()->state : seen->state;
}
}  // namespace viceroy::rdma
