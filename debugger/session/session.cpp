#include "session/session.hpp"

#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <stdexcept>

#include "session/scope.hpp"
#include "session/worker.hpp"

// Commands and events cross on the wire, so each side keeps to these rules:
// - A thread is in at most one of `stops` and `moving`, and only its engine moves it into `stops`.
// - Every command that sets state on a rank has a serial, and the rank ignores an older one. The
//   commands that travel with a spawn can arrive after later ones.
// - Every request ends, with an answer or with the end of its rank.
namespace viceroy::session {
namespace {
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

RankSet without(const RankSet& ranks, const RankSet& removed) {
  RankSet rest;
  for (auto [begin, end] : ranks.runs()) {
    for (const auto& gap : removed.runs()) {
      rest.insert({begin, std::min(end, gap.begin)});
      begin = std::max(begin, gap.end);
    }
    rest.insert({begin, end});
  }
  return rest;
}

RankSet intersection(const RankSet& left, const RankSet& right) {
  return without(left, without(left, right));
}

/// The elements of a container ordered by `ThreadId` that belong to one actor.
auto threads_of(auto& container, MeshId mesh, Rank rank) {
  return std::ranges::subrange(container.lower_bound({mesh, rank, post_mortem_thread}),
                               container.lower_bound({mesh, rank + 1, post_mortem_thread}));
}

json set_command(const Entry& entry, Serial serial) {
  const BreakpointSpec& spec = entry.breakpoint.spec;
  return {{"op", "set_breakpoint"},
          {"serial", serial},
          {"id", entry.breakpoint.id},
          {"file", spec.file},
          {"line", spec.line},
          {"function", spec.function},
          {"on_error", spec.on_error},
          {"condition", spec.condition},
          {"hits", spec.hits},
          {"log", spec.log},
          {"temporary", spec.temporary},
          {"enabled", spec.enabled},
          {"prints", entry.options.logs_on_rank},
          {"checked", entry.breakpoint.state == Breakpoint::State::verified}};
}
}  // namespace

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

  void touch() {
    ++version;
    changed.notify_all();
  }

  void call_back(ClientId client, std::function<void()> callback) {
    worker.post([this, client, callback = std::move(callback)] {
      const auto enter = [this](ClientId id) {
        const Lock lock(mutex);
        in_callback = clients.contains(id) ? id : no_client;
        changed.notify_all();
        return in_callback != no_client;
      };
      try {
        if (enter(client)) callback();
      } catch (...) {
        enter(no_client);
        throw;
      }
      enter(no_client);
    });
  }

  void tell(ClientId id, const Event& event) {
    if (const auto found = clients.find(id); found != clients.end() && found->second->listener)
      call_back(id, [client = found->second, event] { client->listener(event); });
  }

  void publish(const Event& event) {
    for (const auto& [id, client] : clients) tell(id, event);
    touch();
  }

  void send(MeshId mesh, const RankSet& ranks, const json& command) {
    if (!ranks.empty()) worker.post([=, this] { link->send(mesh, ranks, command); });
  }

  /// One cast for each mesh and thread number.
  void send(const std::vector<ThreadId>& threads, json command) {
    std::map<std::pair<MeshId, std::int64_t>, RankSet> casts;
    for (const ThreadId& id : threads) casts[{id.mesh, id.thread}].insert(id.rank);
    for (const auto& [where, ranks] : casts) {
      command["thread"] = where.second;
      send(where.first, ranks, command);
    }
  }

  json hold_command() { return {{"op", "hold"}, {"serial", ++serial}, {"paused", holding}}; }

  /// Stops every rank's timeouts for as long as any thread is stopped or is being stepped.
  void update_hold() {
    const auto blocks = [](const ThreadId& id) { return id.thread != post_mortem_thread; };
    const bool hold = std::ranges::any_of(moving, blocks) ||
                      std::ranges::any_of(stops, [&](auto& stop) { return blocks(stop.first); });
    if (std::exchange(holding, hold) == hold) return;
    const json command = hold_command();
    for (const auto& [id, live] : meshes) send(id, live.alive, command);
  }

  bool has_editor() const {
    return std::ranges::any_of(
        clients, [](auto& client) { return client.second->options.debugs_controller; });
  }

  /// `mismatch` gets the reason if the mesh is meant but lacks the ranks.
  static RankSet covered(const Entry& entry, const LiveMesh& live,
                         std::string* mismatch = nullptr) {
    const Scope& scope = entry.breakpoint.spec.scope;
    const bool everywhere = scope.mesh.empty() && !scope.id && scope.ranks.empty();
    if (live.mesh.id == controller_mesh)
      return entry.options.debugs_controller &&
                     (everywhere || (scope.id == controller_mesh && !scope.procs))
                 ? live.alive
                 : RankSet{};
    try {
      return intersection(covered_ranks(scope, live.mesh, live.added > entry.added), live.alive);
    } catch (const std::invalid_argument& error) {
      if (mismatch) *mismatch = error.what();
      return {};
    }
  }

  void refuse_if_ranks_missing(Entry& entry) const {
    std::string mismatch;
    for (const auto& [id, live] : meshes)
      if (!covered(entry, live, &mismatch).empty()) return;
    if (!mismatch.empty() && !entry.breakpoint.spec.scope.mesh.empty())
      throw std::invalid_argument(mismatch);
  }

  void install(const Entry& entry, json command, Request request = {}) {
    const Serial id = command["serial"];
    command["request"] = id;
    request.installs = entry.breakpoint.id;
    for (const auto& [mesh, live] : meshes) {
      const RankSet ranks = entry.sent ? covered(entry, live) : RankSet{};
      for (const Rank rank : ranks.ranks()) request.waiting.insert({mesh, rank, 0});
      send(mesh, ranks, command);
    }
    finish_if_answered(requests.emplace(id, std::move(request)).first);
  }

  void remove(BreakpointId id) {
    auto node = breakpoints.extract(id);
    if (!node) return;
    install(node.mapped(), {{"op", "remove_breakpoint"}, {"serial", ++serial}, {"id", id}});
    publish(BreakpointChanged{BreakpointChanged::Change::removed, node.mapped().breakpoint});
  }

  /// One rank that has the code outweighs any number that do not.
  void learn(BreakpointId id, const json& status) {
    const auto found = breakpoints.find(id);
    if (found == breakpoints.end()) return;
    Breakpoint& breakpoint = found->second.breakpoint;
    const std::string state = status.value("state", "pending");
    if (state == "verified" && breakpoint.state != Breakpoint::State::verified)
      breakpoint.state = Breakpoint::State::verified;
    else if (state == "refused" && breakpoint.state == Breakpoint::State::pending)
      breakpoint.state = Breakpoint::State::refused;
    else
      return;
    breakpoint.message = status.value("message", "");
    breakpoint.spec.line = status.value("line", breakpoint.spec.line);
    publish(BreakpointChanged{BreakpointChanged::Change::changed, breakpoint});
  }

  void answer(Serial id, const ThreadId& thread, const json& value) {
    const auto found = requests.find(id);
    if (found == requests.end() || !found->second.waiting.erase(thread)) return;
    const Request& request = found->second;
    if (request.installs) learn(request.installs, value);
    if (request.answered)
      call_back(request.client,
                [answered = request.answered, thread, value] { answered(thread, value); });
    finish_if_answered(found);
  }

  void finish_if_answered(std::map<Serial, Request>::iterator found) {
    if (!found->second.waiting.empty()) return;
    if (const Request& request = found->second; request.installed) {
      const auto entry = breakpoints.find(request.installs);
      const Breakpoint known = entry == breakpoints.end() ? Breakpoint{.id = request.installs}
                                                          : entry->second.breakpoint;
      call_back(request.client, [installed = request.installed, known] { installed(known); });
    }
    requests.erase(found);
    pass_barriers();
  }

  void pass_barriers() {
    const auto oldest =
        std::ranges::find_if(requests, [](auto& request) { return request.second.installs != 0; });
    std::erase_if(barriers, [&](const Barrier& barrier) {
      const bool passed = oldest == requests.end() || oldest->first > barrier.after;
      if (passed) call_back(barrier.client, barrier.passed);
      return passed;
    });
  }

  void fail_requests(const std::vector<ThreadId>& threads, const std::string& why, bool installs) {
    std::vector<Serial> open;
    for (const auto& [id, request] : requests)
      if (installs || !request.installs) open.push_back(id);
    for (const Serial id : open)
      for (const ThreadId& thread : threads) answer(id, thread, {{"error", why}});
  }

  void resume(const std::vector<ThreadId>& threads, const Motion& motion) {
    std::vector<ThreadId> running;
    std::vector<ThreadId> stepping;
    std::vector<ThreadId> called_off;
    for (const ThreadId& id : threads) {
      const bool runs = motion.how == "continue" || id.thread == post_mortem_thread;
      if (stops.erase(id))
        (runs ? running : stepping).push_back(id);
      else if (runs && moving.contains(id))
        called_off.push_back(id);
    }
    moving.insert(stepping.begin(), stepping.end());
    send(running, {{"op", "resume"}, {"how", "continue"}});
    send(called_off, {{"op", "call_off"}});
    send(stepping, {{"op", "resume"},
                    {"how", motion.how},
                    {"frame", motion.frame},
                    {"line", motion.line},
                    {"libraries", motion.libraries},
                    {"returns", motion.returns}});
    if (!running.empty()) publish(Resumed{std::move(running), false});
    if (!stepping.empty()) publish(Resumed{std::move(stepping), true});
    update_hold();
  }

  void request_stops(MeshId mesh, const RankSet& ranks, std::int64_t thread, const char* op) {
    std::vector<ThreadId> threads;
    for (const Rank rank : ranks.ranks())
      if (!stops.contains({mesh, rank, thread})) threads.push_back({mesh, rank, thread});
    moving.insert(threads.begin(), threads.end());
    send(threads, {{"op", op}});
    update_hold();
    touch();
  }

  void stopped(const ThreadId& id, const json& event) {
    const auto live = meshes.find(id.mesh);
    const bool alive = live != meshes.end() && live->second.alive.contains(id.rank);
    // The frames of a failed actor last as long as its proc.
    if (!alive && !moving.contains(id)) return send({id}, {{"op", "resume"}, {"how", "continue"}});
    const auto earlier = stops.find(id);
    const bool is_update = event.value("update", false);
    if (is_update && earlier == stops.end()) return;  // It crossed with a resume.
    const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
    const Stop stop{.id = id,
                    .thread_name = event.value("thread_name", ""),
                    .reason = event.at("reason"),
                    .detail = event.value("detail", ""),
                    .breakpoints = event.value("breakpoints", std::vector<BreakpointId>{}),
                    .file = event.value("file", ""),
                    .line = event.value("line", 0),
                    .function = event.value("function", ""),
                    .serial = ++serial,
                    .since = is_update ? earlier->second.since : now.count()};
    for (const BreakpointId hit : stop.breakpoints)
      if (const auto entry = breakpoints.find(hit); entry != breakpoints.end())
        ++entry->second.breakpoint.stops;
    moving.erase(id);
    stops.insert_or_assign(id, stop);
    update_hold();
    publish(Stopped{stop});
  }

  void logged(const ThreadId& id, const json& event) {
    const auto found = breakpoints.find(event.at("breakpoint"));
    if (found == breakpoints.end()) return;
    Entry& entry = found->second;
    const Logged log{id, found->first, event.at("text"), event.value("error", false)};
    if (log.error) {
      if (std::exchange(entry.error_reported, true)) return;
      entry.breakpoint.message = log.text;
      publish(BreakpointChanged{BreakpointChanged::Change::changed, entry.breakpoint});
    }
    tell(entry.breakpoint.owner, log);
  }

  /// A worker process ended.
  void thread_gone(const ThreadId& id) {
    fail_requests({id}, "its process ended", false);
    if (stops.erase(id)) publish(Resumed{{id}, false});
    if (moving.erase(id)) publish(StepEnded{id});
    update_hold();
  }
};

Session::Session(std::shared_ptr<Link> link) : state_(std::make_unique<State>()) {
  state_->link = std::move(link);
}

Session::~Session() = default;

void Session::close() { state_->worker.close(); }

ClientId Session::connect(Listener listener, ClientOptions options) {
  const Lock lock(state_->mutex);
  const ClientId id = ++state_->serial;
  state_->clients[id] = std::make_shared<Client>(std::move(listener), options);
  return id;
}

void Session::disconnect(ClientId client) {
  std::shared_ptr<Client> leaving;  // Outlives the lock, since a listener may own anything.
  std::unique_lock lock(state_->mutex);
  if (auto node = state_->clients.extract(client)) leaving = std::move(node.mapped());
  std::vector<BreakpointId> owned;
  for (const auto& [id, entry] : state_->breakpoints)
    if (entry.breakpoint.owner == client) owned.push_back(id);
  for (const BreakpointId id : owned) state_->remove(id);
  if (!state_->has_editor()) {
    std::vector<ThreadId> own;
    for (const auto& [id, stop] : threads_of(state_->stops, controller_mesh, 0)) own.push_back(id);
    for (const ThreadId& id : threads_of(state_->moving, controller_mesh, 0)) own.push_back(id);
    state_->resume(own, {});
  }
  if (leaving && !state_->worker.is_this_thread())
    state_->changed.wait(lock, [&] { return state_->in_callback != client; });
}

bool Session::has_editor() const {
  const Lock lock(state_->mutex);
  return state_->has_editor();
}

std::vector<Mesh> Session::meshes() const {
  const Lock lock(state_->mutex);
  std::map<Serial, const Mesh*> in_order;
  for (const auto& [id, live] : state_->meshes) in_order[live.added] = &live.mesh;
  std::vector<Mesh> all;
  all.reserve(in_order.size());
  for (const auto& [added, mesh] : in_order) all.push_back(*mesh);
  return all;
}

std::optional<Mesh> Session::mesh(MeshId id) const {
  const Lock lock(state_->mutex);
  const auto found = state_->meshes.find(id);
  return found == state_->meshes.end() ? std::nullopt : std::optional(found->second.mesh);
}

std::vector<Stop> Session::stops() const {
  const Lock lock(state_->mutex);
  std::vector<Stop> all;
  all.reserve(state_->stops.size());
  for (const auto& [id, stop] : state_->stops) all.push_back(stop);
  return all;
}

std::optional<Stop> Session::stop(const ThreadId& thread) const {
  const Lock lock(state_->mutex);
  const auto found = state_->stops.find(thread);
  return found == state_->stops.end() ? std::nullopt : std::optional(found->second);
}

std::vector<ThreadId> Session::moving() const {
  const Lock lock(state_->mutex);
  return {state_->moving.begin(), state_->moving.end()};
}

std::optional<std::string> Session::ended(MeshId mesh, Rank rank) const {
  const Lock lock(state_->mutex);
  if (const auto found = state_->ended.find(mesh); found != state_->ended.end())
    for (const auto& [reason, ranks] : found->second)
      if (ranks.contains(rank)) return reason;
  return std::nullopt;
}

std::vector<Breakpoint> Session::breakpoints() const {
  const Lock lock(state_->mutex);
  std::vector<Breakpoint> all;
  all.reserve(state_->breakpoints.size());
  for (const auto& [id, entry] : state_->breakpoints) all.push_back(entry.breakpoint);
  return all;
}

std::uint64_t Session::wait_for_change(std::uint64_t seen,
                                       std::chrono::milliseconds timeout) const {
  std::unique_lock lock(state_->mutex);
  state_->changed.wait_for(lock, timeout, [&] { return state_->version > seen; });
  return state_->version;
}

Breakpoint Session::add_breakpoint(ClientId client, BreakpointSpec spec,
                                   std::function<void(const Breakpoint&)> installed) {
  Entry entry{.breakpoint = {.owner = client, .spec = std::move(spec)}};
  std::unique_lock lock(state_->mutex, std::defer_lock);
  try {
    check_spec(entry.breakpoint.spec);
    state_->link->check(entry.breakpoint);
    lock.lock();
    entry.added = ++state_->serial;
    state_->refuse_if_ranks_missing(entry);
  } catch (const std::invalid_argument& error) {
    entry.breakpoint.state = Breakpoint::State::refused;
    entry.breakpoint.message = error.what();
  }
  if (!lock) lock.lock();
  if (const auto owner = state_->clients.find(client); owner != state_->clients.end())
    entry.options = owner->second->options;
  entry.sent = entry.breakpoint.state != Breakpoint::State::refused;
  entry.breakpoint.id = ++state_->last_breakpoint;
  state_->breakpoints.emplace(entry.breakpoint.id, entry);
  state_->publish(BreakpointChanged{BreakpointChanged::Change::added, entry.breakpoint});
  state_->install(entry, set_command(entry, ++state_->serial),
                  {.client = client, .installed = std::move(installed)});
  return entry.breakpoint;
}

void Session::change_breakpoint(BreakpointId id, const BreakpointSpec& spec) {
  const auto find = [&]() -> Entry& {
    const auto found = state_->breakpoints.find(id);
    if (found == state_->breakpoints.end())
      throw std::invalid_argument("there is no breakpoint " + std::to_string(id));
    return found->second;
  };
  std::unique_lock lock(state_->mutex);
  Breakpoint trial{.spec = find().breakpoint.spec};
  lock.unlock();
  trial.spec.condition = spec.condition;
  trial.spec.hits = spec.hits;
  trial.spec.log = spec.log;
  trial.spec.enabled = spec.enabled;
  check_spec(trial.spec);
  state_->link->check(trial);
  if (trial.state == Breakpoint::State::refused) throw std::invalid_argument(trial.message);

  lock.lock();
  Entry& entry = find();
  entry.breakpoint.spec = trial.spec;
  if (std::exchange(entry.error_reported, false)) entry.breakpoint.message.clear();
  state_->publish(BreakpointChanged{BreakpointChanged::Change::changed, entry.breakpoint});
  state_->install(entry, set_command(entry, ++state_->serial));
}

void Session::remove_breakpoint(BreakpointId id) {
  const Lock lock(state_->mutex);
  state_->remove(id);
}

void Session::when_installed(ClientId client, std::function<void()> installed) {
  const Lock lock(state_->mutex);
  state_->barriers.push_back({state_->serial, client, std::move(installed)});
  state_->pass_barriers();
}

void Session::resume(const std::vector<ThreadId>& threads, const Motion& motion) {
  static const std::set<std::string> known{"continue", "step", "next", "finish", "until"};
  if (!known.contains(motion.how))
    throw std::invalid_argument("'" + motion.how + "' is no way to resume");
  const Lock lock(state_->mutex);
  state_->resume(threads, motion);
}

void Session::call_off(const std::vector<ThreadId>& threads) {
  const Lock lock(state_->mutex);
  std::vector<ThreadId> moving = threads;
  std::erase_if(moving, [&](const ThreadId& id) { return !state_->moving.contains(id); });
  state_->resume(moving, {});
}

void Session::pause(MeshId mesh, const RankSet& ranks) {
  const Lock lock(state_->mutex);
  if (const auto live = state_->meshes.find(mesh); live != state_->meshes.end())
    state_->request_stops(mesh, intersection(ranks, live->second.alive), 0, "pause");
}

void Session::open_post_mortem(MeshId mesh, const RankSet& ranks) {
  const Lock lock(state_->mutex);
  std::vector<ThreadId> stale;  // They may show an older failure.
  for (const Rank rank : ranks.ranks()) stale.push_back({mesh, rank, post_mortem_thread});
  state_->resume(stale, {});
  state_->request_stops(mesh, ranks, post_mortem_thread, "post_mortem");
}

void Session::query(ClientId client, const std::vector<ThreadId>& threads, const json& question,
                    Answered answered) {
  const Lock lock(state_->mutex);
  const Serial id = ++state_->serial;
  state_->requests[id] = {.client = client,
                          .waiting = {threads.begin(), threads.end()},
                          .answered = std::move(answered)};
  const bool needs_stop = question.value("op", "") != "source";
  std::vector<ThreadId> asked;
  for (const ThreadId& thread : threads) {
    const auto live = state_->meshes.find(thread.mesh);
    const bool alive = live != state_->meshes.end() && live->second.alive.contains(thread.rank);
    if (state_->stops.contains(thread) || (alive && !needs_stop))
      asked.push_back(thread);
    else
      state_->answer(id, thread, {{"error", alive ? "it is not stopped" : "it has ended"}});
  }
  if (threads.empty()) state_->requests.erase(id);
  state_->send(asked, {{"op", "query"}, {"request", id}, {"question", question}});
}

void Session::interrupt(const std::vector<ThreadId>& threads) {
  const Lock lock(state_->mutex);
  state_->send(threads, {{"op", "interrupt"}});
}

json Session::add_mesh(const Mesh& mesh, std::optional<RankSet> starting) {
  const Lock lock(state_->mutex);
  const Serial serial = ++state_->serial;
  if (!starting) starting.emplace().insert({0, mesh.count()});
  const MeshId id = mesh.id;
  LiveMesh& live = state_->meshes.try_emplace(id, mesh, RankSet{}, serial).first->second;
  live.alive.merge(*starting);
  for (auto& [reason, ranks] : state_->ended[id]) ranks = without(ranks, *starting);
  json commands = json::array();
  const auto add = [&](const RankSet& ranks, const json& command) {
    json runs = json::array();
    for (const auto& [begin, end] : ranks.runs()) runs.push_back({begin, end});
    if (!ranks.empty()) commands.push_back({{"ranks", runs}, {"command", command}});
  };
  if (state_->holding) add(live.alive, state_->hold_command());
  for (const auto& [number, entry] : state_->breakpoints)
    if (entry.sent) add(State::covered(entry, live), set_command(entry, serial));
  state_->publish(MeshAdded{live.mesh});
  return commands;
}

void Session::end_rank(MeshId mesh, Rank rank, const std::string& reason) {
  const Lock lock(state_->mutex);
  const auto live = state_->meshes.find(mesh);
  std::vector<ThreadId> held;
  for (const auto& [id, stop] : threads_of(state_->stops, mesh, rank)) held.push_back(id);
  for (const ThreadId& id : threads_of(state_->moving, mesh, rank)) held.push_back(id);
  for (const ThreadId& id : held) {
    state_->stops.erase(id);
    state_->moving.erase(id);
  }
  const bool was_held = !held.empty();
  held.push_back({mesh, rank, 0});
  state_->fail_requests(held, "it has ended: " + reason, true);

  const bool was_alive = live != state_->meshes.end() && live->second.alive.contains(rank);
  if (was_alive) {
    // Its proc may live on, and must not be left with a stopped thread or with stopped timeouts.
    RankSet one;
    one.insert(rank);
    if (state_->holding || !state_->breakpoints.empty())
      state_->send(mesh, one, {{"op", "release"}});
    state_->ended[mesh][reason].insert(rank);
    live->second.alive = without(live->second.alive, one);
  }
  if (was_alive || was_held) state_->publish(Ended{mesh, rank, reason, was_held});
  if (was_alive && live->second.alive.empty()) {
    state_->meshes.erase(live);
    state_->publish(MeshRemoved{mesh});
  }
  state_->update_hold();
}

void Session::receive(MeshId mesh, Rank rank, const json& event) {
  const Lock lock(state_->mutex);
  const ThreadId id{mesh, rank, event.value("thread", std::int64_t{0})};
  const std::string kind = event.at("event");
  if (kind == "answer") {
    state_->answer(event.at("request"), id, event.at("answer"));
  } else if (kind == "stopped") {
    state_->stopped(id, event);
  } else if (kind == "step_ended") {
    if (state_->moving.erase(id)) state_->publish(StepEnded{id});
    state_->update_hold();
  } else if (kind == "status") {
    state_->learn(event.at("breakpoint"), event);
  } else if (kind == "logged") {
    state_->logged(id, event);
  } else if (kind == "thread_gone") {
    state_->thread_gone(id);
  }
}
}  // namespace viceroy::session
