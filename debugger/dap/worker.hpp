#pragma once
#include <chrono>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

namespace viceroy::dap {
using Clock = std::chrono::steady_clock;

/// A thread that runs tasks in the order in which they fall due. Tasks must not throw.
class Worker {
 public:
  Worker();
  ~Worker() { finish(); }

  /// From any thread. After `finish`, the task is dropped.
  void post(std::function<void()> task, Clock::duration delay = {});
  /// Runs the tasks that are due, drops the others, and ends the thread.
  void finish();

 private:
  void run();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::multimap<Clock::time_point, std::function<void()>> tasks_;
  bool finishing_ = false;
  std::thread thread_;
};
}  // namespace viceroy::dap
