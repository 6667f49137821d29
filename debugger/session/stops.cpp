// The threads that a session holds, and how they move.
#include <stdexcept>

#include "session/state.hpp"

namespace viceroy::session {
json Session::State::hold_command() {
  return {{"op", "hold"}, {"serial", ++serial}, {"paused", holding}};
}

void Session::State::update_hold() {
  const auto blocks = [](const ThreadId& id) { return id.thread != post_mortem_thread; };
  const bool hold = std::ranges::any_of(moving, blocks) ||
                    std::ranges::any_of(stops, [&](auto& stop) { return blocks(stop.first); });
  if (std::exchange(holding, hold) == hold) return;
  const json command = hold_command();
  for (const auto& [id, live] : meshes) send(id, live.alive, command);
}

void Session::State::resume(const std::vector<ThreadId>& threads, const Motion& motion) {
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

void Session::State::request_stops(MeshId mesh, const RankSet& ranks, std::int64_t thread,
                                   const char* op) {
  std::vector<ThreadId> threads;
  for (const Rank rank : ranks.ranks())
    if (!stops.contains({mesh, rank, thread})) threads.push_back({mesh, rank, thread});
  moving.insert(threads.begin(), threads.end());
  send(threads, {{"op", op}});
  update_hold();
  touch();
}

void Session::State::stopped(const ThreadId& id, const json& event) {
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

void Session::State::thread_gone(const ThreadId& id) {
  fail_requests({id}, "its process ended", false);
  if (stops.erase(id)) publish(Resumed{{id}, false});
  if (moving.erase(id)) publish(StepEnded{id});
  update_hold();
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
}  // namespace viceroy::session
