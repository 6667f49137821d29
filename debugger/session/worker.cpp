#include "session/worker.hpp"

#include <pthread.h>

#include <csignal>
#include <cstdio>

namespace viceroy::session {
void Worker::post(std::function<void()> task) {
  {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
    if (!closed_ && !thread_.joinable()) thread_ = std::thread([this] { run(); });
  }
  posted_.notify_one();
}

void Worker::close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  std::thread thread = std::move(thread_);
  lock.unlock();
  posted_.notify_one();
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
    posted_.wait(lock, [this] { return closed_ || !tasks_.empty(); });
    if (closed_) return;
    const std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    try {
      task();
    } catch (const std::exception& error) {  // One face's bug must not end the user's job.
      std::fprintf(stderr, "viceroy: error in the debug session: %s\n", error.what());
    }
  }
}
}  // namespace viceroy::session
