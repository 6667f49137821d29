#include "dap/worker.hpp"

#include <utility>

namespace viceroy::dap {
Worker::Worker() : thread_([this] { run(); }) {}

void Worker::post(std::function<void()> task, Clock::duration delay) {
  const std::lock_guard lock(mutex_);
  if (finishing_) return;
  tasks_.emplace(Clock::now() + delay, std::move(task));
  changed_.notify_one();
}

void Worker::finish() {
  {
    const std::lock_guard lock(mutex_);
    if (std::exchange(finishing_, true)) return;
    changed_.notify_one();
  }
  thread_.join();
  tasks_.clear();
}

void Worker::run() {
  std::unique_lock lock(mutex_);
  while (true) {
    if (!tasks_.empty() && tasks_.begin()->first <= Clock::now()) {
      auto task = tasks_.extract(tasks_.begin());
      lock.unlock();
      task.mapped()();
      lock.lock();
    } else if (finishing_) {
      return;
    } else if (tasks_.empty()) {
      changed_.wait(lock);
    } else {
      changed_.wait_until(lock, tasks_.begin()->first);
    }
  }
}
}  // namespace viceroy::dap
