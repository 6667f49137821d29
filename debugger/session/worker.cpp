#include "session/worker.hpp"

#include <pthread.h>

#include <csignal>
#include <cstdio>

namespace viceroy::session {
void Worker::post(std::function<void()> task, Clock::duration delay) {
  const std::lock_guard lock(mutex_);
  tasks_.emplace(Clock::now() + delay, std::move(task));
  if (!last_due_ && !thread_.joinable()) thread_ = std::thread([this] { run(); });
  changed_.notify_one();
}

void Worker::end_after(Clock::time_point due) {
  std::unique_lock lock(mutex_);
  if (!last_due_) last_due_ = due;
  std::thread thread = std::move(thread_);
  lock.unlock();
  changed_.notify_one();
  if (thread.joinable()) thread.join();
}

bool Worker::is_this_thread() const {
  const std::lock_guard lock(mutex_);
  return thread_.get_id() == std::this_thread::get_id();
}

void Worker::run() {
  pthread_setname_np(pthread_self(), "debug session");
  sigset_t interrupt;  // Ctrl-C is for the main thread, which may be blocked in a system call.
  sigemptyset(&interrupt);
  sigaddset(&interrupt, SIGINT);
  pthread_sigmask(SIG_BLOCK, &interrupt, nullptr);

  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return last_due_ || !tasks_.empty(); });
    if (last_due_ && (tasks_.empty() || tasks_.begin()->first > *last_due_)) return;
    if (const Clock::time_point due = tasks_.begin()->first; due > Clock::now()) {
      changed_.wait_until(lock, due);
      continue;
    }
    const std::function<void()> task = std::move(tasks_.extract(tasks_.begin()).mapped());
    lock.unlock();
    try {
      task();
    } catch (const std::exception& error) {  // One face's bug must not end the user's job.
      std::fprintf(stderr, "viceroy: error in the debug session: %s\n", error.what());
    }
  }
}
}  // namespace viceroy::session
