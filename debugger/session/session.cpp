// Clients, meshes, and the requests that are out with the ranks.
#include "session/session.hpp"

#include "session/state.hpp"

namespace viceroy::session {
void Session::State::touch() {
  ++version;
  changed.notify_all();
}

void Session::State::call_back(ClientId client, std::function<void()> callback) {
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

void Session::State::tell(ClientId id, const Event& event) {
  if (const auto found = clients.find(id); found != clients.end() && found->second->listener)
    call_back(id, [client = found->second, event] { client->listener(event); });
}

void Session::State::publish(const Event& event) {
  for (const auto& [id, client] : clients) tell(id, event);
  touch();
}

void Session::State::send(MeshId mesh, const RankSet& ranks, const json& command) {
  if (!ranks.empty()) worker.post([=, this] { link->send(mesh, ranks, command); });
}

void Session::State::send(const std::vector<ThreadId>& threads, json command) {
  std::map<std::pair<MeshId, std::int64_t>, RankSet> casts;
  for (const ThreadId& id : threads) casts[{id.mesh, id.thread}].insert(id.rank);
  for (const auto& [where, ranks] : casts) {
    command["thread"] = where.second;
    send(where.first, ranks, command);
  }
}

bool Session::State::has_editor() const {
  return std::ranges::any_of(clients,
                             [](auto& client) { return client.second->options.debugs_controller; });
}

void Session::State::answer(Serial id, const ThreadId& thread, const json& value) {
  const auto found = requests.find(id);
  if (found == requests.end() || !found->second.waiting.erase(thread)) return;
  const Request& request = found->second;
  if (request.installs) learn(request.installs, value);
  if (request.answered)
    call_back(request.client,
              [answered = request.answered, thread, value] { answered(thread, value); });
  finish_if_answered(found);
}

void Session::State::finish_if_answered(std::map<Serial, Request>::iterator found) {
  if (!found->second.waiting.empty()) return;
  if (const Request& request = found->second; request.installed) {
    const auto entry = breakpoints.find(request.installs);
    const Breakpoint known =
        entry == breakpoints.end() ? Breakpoint{.id = request.installs} : entry->second.breakpoint;
    call_back(request.client, [installed = request.installed, known] { installed(known); });
  }
  requests.erase(found);
  pass_barriers();
}

void Session::State::fail_requests(const std::vector<ThreadId>& threads, const std::string& why,
                                   bool installs) {
  std::vector<Serial> open;
  for (const auto& [id, request] : requests)
    if (installs || !request.installs) open.push_back(id);
  for (const Serial id : open)
    for (const ThreadId& thread : threads) answer(id, thread, {{"error", why}});
}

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

std::optional<std::string> Session::ended(MeshId mesh, Rank rank) const {
  const Lock lock(state_->mutex);
  if (const auto found = state_->ended.find(mesh); found != state_->ended.end())
    for (const auto& [reason, ranks] : found->second)
      if (ranks.contains(rank)) return reason;
  return std::nullopt;
}

std::uint64_t Session::wait_for_change(std::uint64_t seen,
                                       std::chrono::milliseconds timeout) const {
  std::unique_lock lock(state_->mutex);
  state_->changed.wait_for(lock, timeout, [&] { return state_->version > seen; });
  return state_->version;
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
  if (was_alive && live->second.alive.empty()) state_->meshes.erase(live);
  state_->update_hold();
}

void Session::forget_mesh(MeshId mesh) {
  const Lock lock(state_->mutex);
  state_->ended.erase(mesh);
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
