#pragma once
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "os/event_loop.hpp"
#include "transport/fabric.hpp"

namespace viceroy::host {
/// One agent's view of the others. Host 0, the controller's, starts them and judges which are lost.
class Cluster {
 public:
  using Lost = std::function<void(wire::HostId, const std::string& why)>;

  /// `directory` is the controller's. What other agents send is appended to `arrivals`.
  Cluster(os::EventLoop& loop, std::vector<wire::Message>& arrivals,
          std::filesystem::path directory, wire::HostId self, Lost lost);

  /// Why `host` is lost, or null.
  const std::string* fate(wire::HostId host) const;
  void send(wire::HostId host, const wire::Message& message);
  void mark_lost(wire::HostId host, const std::string& why);

  // The rest is for host 0.

  /// Starts agents on this machine that stand in for hosts, and returns the first's id. The others
  /// follow it. One that is silent for `timeout` is lost.
  wire::HostId add_local_hosts(int count, std::chrono::seconds timeout);
  std::vector<wire::HostId> live_hosts() const;
  void heard_from(wire::HostId host);
  /// Ends a host's agent, and so its procs.
  void remove(wire::HostId host, const std::string& why);
  /// Takes the news of any child's exit.
  void reaped(pid_t pid, const std::string& how);

 private:
  struct Member {
    pid_t pid = 0;
    std::chrono::seconds timeout{};
    std::chrono::seconds silent{};
  };

  void listen();
  std::string endpoint(wire::HostId host) const;
  void check_pulses();

  os::EventLoop& loop_;
  std::vector<wire::Message>& arrivals_;
  std::filesystem::path directory_;
  os::Fd folder_;
  wire::HostId self_;
  Lost lost_;
  std::optional<transport::Fabric> fabric_;  // Only once there is a second host.
  std::optional<os::EventLoop::Watch> watch_;
  std::map<wire::HostId, Member> members_;
  std::map<wire::HostId, std::string> fates_;
  wire::HostId next_ = 1;
};
}  // namespace viceroy::host
