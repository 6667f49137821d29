#pragma once
#include <filesystem>
#include <list>
#include <nlohmann/json_fwd.hpp>
#include <optional>

#include "host/cluster.hpp"
#include "os/errands.hpp"
#include "transport/greeting.hpp"

namespace viceroy::host {
/// Host 0's dealings with other agents: it wins them for its controller, judges when they are lost,
/// and dismisses them. `Station` is the other side.
class Recruiter {
 public:
  using Done = std::function<void(const std::string& json)>;

  /// `directory` and `python` are for the agents that it starts on this machine.
  Recruiter(os::EventLoop& loop, Cluster& cluster, std::filesystem::path directory,
            std::string python);

  /// Begins to attach the agents at the request's "addresses", first starting them here if "local".
  /// Returns the first's id, which the others follow. "key" and "versions" must be the agents'.
  /// Each gets "patience" seconds to answer, and is then lost after "timeout" seconds of silence.
  wire::HostId attach(const nlohmann::json& request);
  /// Once these hosts have joined or failed to, gives the fates of those that are lost.
  void await(const std::vector<wire::HostId>& hosts, Done done);
  /// Has their agents exit.
  void dismiss(const std::vector<wire::HostId>& hosts, const Done& done);

  void lost(wire::HostId host);
  /// Takes the news of any child's exit.
  void reaped(pid_t pid, const std::string& how);

 private:
  /// Hosts that join together, and so form a tree.
  struct Group {
    wire::HostId first = 0;
    std::vector<Member> members;
    std::size_t undecided = 0;
    os::Clock::time_point deadline;
    std::chrono::duration<double> patience{};
    int timeout = 0;
  };
  struct Watched {
    int timeout = 0;
    bool checking = false;
  };

  void start_here(wire::HostId host, const std::string& address);
  void greet(wire::HostId host, const std::string& address, nlohmann::json question,
             std::function<void(const transport::Greeted&)> done);
  void invite(const std::shared_ptr<Group>& group, wire::HostId host);
  void keep_waiting(wire::HostId host, const std::string& endpoint);
  void decide(Group& group, wire::HostId host, const std::string& failure);
  void finish_waits();
  void judge();
  void check(wire::HostId host);

  os::EventLoop& loop_;
  Cluster& cluster_;
  std::filesystem::path directory_;
  std::string python_;
  std::string key_;
  std::string versions_;
  std::optional<transport::Switchboard> board_;
  os::Errands greetings_{loop_, 32};
  std::map<wire::HostId, Watched> watched_;
  std::map<wire::HostId, pid_t> children_;
  std::list<std::pair<std::vector<wire::HostId>, Done>> waits_;
};
}  // namespace viceroy::host
