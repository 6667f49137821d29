#pragma once
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "os/event_loop.hpp"
#include "transport/fabric.hpp"
#include "transport/switchboard.hpp"

namespace viceroy::host {
/// Silence is counted in an agent's own ticks, so that suspending a machine loses no host.
inline constexpr std::chrono::milliseconds tick{200};

/// What an agent has agreed to with a controller.
struct Terms {
  wire::Id session = 0;  // The same on all of that controller's hosts.
  wire::HostId host = 0;
  int timeout = 0;   // Ticks of the controller's silence that end it.
  int patience = 0;  // More of them at first, while other hosts are joining.
};

/// Another host, as host 0 tells all of them.
struct Member {
  wire::HostId parent = 0;
  std::string address;   // As the user gave it.
  std::string name;      // Empty if it never answered.
  std::string endpoint;  // Where host 0 dials it.
  std::string nearby;    // Where the others do.

  /// "node7 (tcp://10.0.0.7:22222)"
  std::string label() const { return name.empty() ? address : name + " (" + address + ")"; }
};

/// One agent's view of the others: who they are, which are lost, and the way to each.
class Cluster {
 public:
  struct Hooks {
    std::function<void(wire::HostId, const std::string& why)> lost;
    /// The controller is done with this host, or has gone silent.
    std::function<void(const std::string& why)> dismissed;
  };

  /// What other agents send is appended to `arrivals`.
  Cluster(os::EventLoop& loop, std::vector<wire::Message>& arrivals, Terms terms, Hooks hooks);
  /// Until this, it is alone and has no timer.
  void connect(transport::Switchboard& board);

  const Terms& terms() const { return terms_; }
  const Member& member(wire::HostId host) const { return members_.at(host); }
  std::vector<wire::HostId> live_hosts() const;
  /// Why `host` is lost, or null.
  const std::string* fate(wire::HostId host) const;
  /// Ticks since `host` was heard.
  int silence(wire::HostId host) const { return fabric_.silence(host); }
  int controller_silence() const { return members_.empty() ? ticks_ : silence(0); }
  /// The controller has greeted this host, which waits for the others to join.
  void greeted() { ticks_ = members_.empty() ? 0 : ticks_; }

  /// To those of `hosts` that are not lost.
  void send(std::vector<wire::HostId> hosts, const wire::Message& message);
  void receive(std::string_view frame, const std::string& caller);
  /// Sends what has gathered, and returns whether anything arrived meanwhile.
  bool flush();
  /// Tells host 0, or from there all others, that this agent is done.
  void leave(const std::string& why);

  /// Every member and its fate, as JSON.
  std::string roster() const;
  void take_roster(const std::string& text);
  void mark_lost(wire::HostId host, const std::string& why);

  // The rest is for host 0, which admits hosts and judges which are lost.

  /// Numbers some hosts, and returns the first's id. Messages to them are held until `admit`.
  wire::HostId reserve(const std::vector<std::string>& addresses);
  void admit(wire::HostId first, const std::vector<Member>& members);
  bool joining(wire::HostId host) const { return joining_.contains(host); }
  void bid_farewell(wire::HostId host, const std::string& why) {
    fabric_.bid_farewell({host}, why);
  }
  std::function<void()> on_tick = [] {};

 private:
  std::string frame_for(wire::HostId host, std::string_view packets) const;
  void tell_of_loss(std::vector<wire::HostId> hosts, wire::HostId lost);
  void beat(os::Clock::time_point due);

  os::EventLoop& loop_;
  Terms terms_;
  Hooks hooks_;
  transport::Fabric fabric_;
  transport::Switchboard* board_ = nullptr;
  std::map<wire::HostId, Member> members_;
  std::map<wire::HostId, std::string> fates_;
  std::set<wire::HostId> joining_;
  std::vector<std::pair<std::vector<wire::HostId>, wire::Message>> held_;
  int ticks_ = 0;
};
}  // namespace viceroy::host
