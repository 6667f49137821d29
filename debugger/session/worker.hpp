#pragma once
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace viceroy::session {
/// A thread that runs tasks in order. It starts with the first one. Any thread may post.
class Worker {
 public:
  ~Worker() { close(); }

  void post(std::function<void()> task);
  /// Waits for the task in progress, and drops the others, now and later.
  void close();
  bool is_this_thread() const;

 private:
  void run();

  mutable std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::function<void()>> tasks_;
  bool closed_ = false;
  std::thread thread_;
};
}  // namespace viceroy::session
