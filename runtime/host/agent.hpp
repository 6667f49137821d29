#pragma once
#include <filesystem>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "host/cluster.hpp"
#include "host/combiner.hpp"
#include "host/procs.hpp"

namespace viceroy::host {
/// Serves one host: routes every message of its procs, and tells of their ends.
///
/// - There is one path between any two procs, so messages from one to the other keep their order.
/// - A proc's output is passed on before the messages that it sent afterwards, and those before the
///   news of its end.
/// - Whoever has sent to a mesh hears when one of its procs or actors ends, as the controller does.
///
/// All of it runs on one thread, but for services.
class Agent {
 public:
  /// `directory` is the controller's. Host 0 gets the socket of the controller, its parent.
  Agent(std::filesystem::path directory, wire::HostId host, os::Fd controller);

  /// Serves until the controller hangs up or a signal says to stop.
  void run();

 private:
  /// Replies from the threads of services, which may outlive the agent.
  struct Finished {
    std::mutex mutex;
    std::vector<wire::Message> replies;
    os::Bell bell;
  };

  void accept_guest();
  void read_signals();
  void handle_arrivals();
  void handle(wire::Message message);
  void send(wire::Message message);
  void cast(wire::Message message);
  void deliver(wire::Message message);
  void refuse(const wire::Message& message, wire::Outcome outcome, const std::string& why);
  void park(wire::Message message);
  void note_will(Proc& owner, const wire::Message& message);
  void proc_ended(Proc& proc);
  void announce(wire::Message notice);
  void host_lost(wire::HostId host, const std::string& why);

  // In control.cpp.
  void control(const wire::Message& message);
  void start_procs(const wire::Message& message);
  void stop_procs(const wire::Message& message);
  void serve(const wire::Message& message);
  std::vector<wire::Address> addresses_here(const wire::Message& message) const;
  void answer(const wire::Header& request, std::string_view text);

  const wire::HostId host_;
  const std::filesystem::path directory_;
  const std::string name_;
  os::EventLoop loop_;
  std::vector<wire::Message> arrivals_;
  Procs procs_;
  Cluster cluster_;
  Combiner combiner_;
  std::map<wire::Id, std::set<wire::Address>> watchers_;   // By the mesh that they sent to.
  std::map<wire::Id, std::vector<wire::Message>> parked_;  // For meshes that are not here yet.
  std::map<wire::Id, std::string> meshes_;                 // Host 0's list, as owners gave it.
  std::map<wire::Id, std::set<wire::Id>> actors_on_;       // The actor meshes of each proc mesh.
  std::vector<wire::Address> unflushed_;
  std::list<std::unique_ptr<Peer>> strangers_;  // Guests that have sent nothing yet.
  std::shared_ptr<Finished> finished_ = std::make_shared<Finished>();
  os::Fd listener_;
  os::Fd signals_;
  std::list<os::EventLoop::Watch> watches_;
  bool running_ = true;
};

/// The agent program: `viceroy-agent DIRECTORY HOST`. Host 0 has the controller's socket as its
/// standard input. It leaves no process and no file behind.
int run_agent(const std::vector<std::string>& arguments);
}  // namespace viceroy::host
