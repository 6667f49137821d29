#pragma once
#include <deque>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "os/event_loop.hpp"
#include "os/process.hpp"

namespace viceroy::host {
/// The agent's handle on a Python process that forks procs.
///
/// A request is one packet on the zygote's descriptor 3, carrying a file of JSON and then three
/// descriptors for each proc. The answer is their pids, sent once the agent is their parent.
class Zygote {
 public:
  /// A packet carries at most 253 descriptors.
  static constexpr std::size_t largest_batch = 64;

  struct Batch {
    std::string spec;
    std::vector<os::Fd> fds;  // The socket, stdout and stderr of each proc.
    /// Gets the pids in order. Those missing did not start, for the reason given.
    std::function<void(const std::vector<pid_t>&, const std::string& error)> done;
  };

  Zygote(os::EventLoop& loop, const os::Command& command);
  Zygote(const Zygote&) = delete;
  ~Zygote();

  pid_t pid() const { return pid_; }
  bool idle() const { return batches_.empty(); }
  void fork(Batch batch);
  /// Fails the batches that are left, now that the zygote has been reaped.
  void exited(const std::string& how);

 private:
  void send_front();
  void read_answer();
  void finish_front(const std::vector<pid_t>& pids, const std::string& error);

  os::Fd socket_;
  os::Fd errors_ = os::Fd::memory("viceroy-zygote");
  pid_t pid_ = 0;
  std::deque<Batch> batches_;
  std::unique_ptr<os::EventLoop::Watch> watch_;
};
}  // namespace viceroy::host
