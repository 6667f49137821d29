// What the three parts of a session share. Only they include this.
#pragma once
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "session/session.hpp"
#include "session/worker.hpp"

// Commands and events cross on the wire, so each side keeps to these rules:
// - A thread is in at most one of `stops` and `moving`, and only its engine moves it into `stops`.
// - Every command that sets state on a rank has a serial, and the rank ignores an older one. The
//   commands that travel with a spawn can arrive after later ones.
// - Every request ends, with an answer or with the end of its rank.
namespace viceroy::session {
using nlohmann::json;
using Lock = std::lock_guard<std::mutex>;
using Serial = std::int64_t;

constexpr std::int64_t post_mortem_thread = -1;
constexpr ClientId no_client = 0;

struct Client {
  Session::Listener listener;
  ClientOptions options;
};

struct LiveMesh {
  Mesh mesh;
  RankSet alive;
  Serial added;
};

struct Entry {
  Breakpoint breakpoint;
  ClientOptions options;
  Serial added = 0;
  bool sent = false;  // One that is refused here never reaches a rank.
  bool error_reported = false;
};

struct Request {
  ClientId client = no_client;
  std::set<ThreadId> waiting;
  Session::Answered answered;
  BreakpointId installs = 0;
  std::function<void(const Breakpoint&)> installed;
};

struct Barrier {
  Serial after;
  ClientId client;
  std::function<void()> passed;
};

/// The elements of a container ordered by `ThreadId` that belong to one actor.
auto threads_of(auto& container, MeshId mesh, Rank rank) {
  return std::ranges::subrange(container.lower_bound({mesh, rank, post_mortem_thread}),
                               container.lower_bound({mesh, rank + 1, post_mortem_thread}));
}

/// What sets or changes a breakpoint on a rank.
json set_command(const Entry& entry, Serial serial);

/// Its methods need `mutex` held. They never call out: they post to `worker`.
struct Session::State {
  std::shared_ptr<Link> link;
  mutable std::mutex mutex;
  mutable std::condition_variable changed;
  std::uint64_t version = 1;
  Serial serial = 0;
  BreakpointId last_breakpoint = 0;
  std::map<ClientId, std::shared_ptr<Client>> clients;
  ClientId in_callback = no_client;
  std::map<MeshId, LiveMesh> meshes;
  std::map<MeshId, std::map<std::string, RankSet>> ended;
  std::map<BreakpointId, Entry> breakpoints;
  std::map<ThreadId, Stop> stops;
  std::set<ThreadId> moving;
  std::map<Serial, Request> requests;
  std::vector<Barrier> barriers;
  bool holding = false;
  Worker worker;

  // In session.cpp.
  void touch();
  void call_back(ClientId client, std::function<void()> callback);
  void tell(ClientId id, const Event& event);
  void publish(const Event& event);
  void send(MeshId mesh, const RankSet& ranks, const json& command);
  /// One cast for each mesh and thread number.
  void send(const std::vector<ThreadId>& threads, json command);
  bool has_editor() const;
  void answer(Serial id, const ThreadId& thread, const json& value);
  void finish_if_answered(std::map<Serial, Request>::iterator found);
  void fail_requests(const std::vector<ThreadId>& threads, const std::string& why, bool installs);

  // In breakpoints.cpp.
  /// `mismatch` gets the reason if the mesh is meant but lacks the ranks.
  static RankSet covered(const Entry& entry, const LiveMesh& live, std::string* mismatch = nullptr);
  void refuse_if_ranks_missing(Entry& entry) const;
  void install(const Entry& entry, json command, Request request = {});
  void remove(BreakpointId id);
  /// One rank that has the code outweighs any number that do not.
  void learn(BreakpointId id, const json& status);
  void pass_barriers();
  void logged(const ThreadId& id, const json& event);

  // In stops.cpp.
  json hold_command();
  /// Stops every rank's timeouts for as long as any thread is stopped or is being stepped.
  void update_hold();
  void resume(const std::vector<ThreadId>& threads, const Motion& motion);
  void request_stops(MeshId mesh, const RankSet& ranks, std::int64_t thread, const char* op);
  void stopped(const ThreadId& id, const json& event);
  /// A worker process ended.
  void thread_gone(const ThreadId& id);
};
}  // namespace viceroy::session
