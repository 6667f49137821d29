#pragma once
#include <chrono>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

namespace viceroy::session {
/// A thread that runs tasks in the order in which they fall due. It starts with the first one. Any
/// thread may post. A task that will never run is kept until the worker is destroyed, since the
/// poster may hold a lock that its destructor needs.
class Worker {
 public:
  using Clock = std::chrono::steady_clock;

  ~Worker() { close(); }

  void post(std::function<void()> task, Clock::duration delay = {});
  /// Waits for the task in progress, and runs no other, now or later.
  void close() { end_after(Clock::time_point::min()); }
  /// The same, but those that are due now run first.
  void finish() { end_after(Clock::now()); }
  bool is_this_thread() const;

 private:
  void end_after(Clock::time_point due);
  void run();

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::multimap<Clock::time_point, std::function<void()>> tasks_;
  std::optional<Clock::time_point> last_due_;
  std::thread thread_;
};
}  // namespace viceroy::session
