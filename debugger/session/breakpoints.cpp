// A session's breakpoints, and which ranks have them.
#include <stdexcept>

#include "session/scope.hpp"
#include "session/state.hpp"

namespace viceroy::session {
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

RankSet Session::State::covered(const Entry& entry, const LiveMesh& live, std::string* mismatch) {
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

void Session::State::refuse_if_ranks_missing(Entry& entry) const {
  std::string mismatch;
  for (const auto& [id, live] : meshes)
    if (!covered(entry, live, &mismatch).empty()) return;
  if (!mismatch.empty() && !entry.breakpoint.spec.scope.mesh.empty())
    throw std::invalid_argument(mismatch);
}

void Session::State::install(const Entry& entry, json command, Request request) {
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

void Session::State::remove(BreakpointId id) {
  auto node = breakpoints.extract(id);
  if (!node) return;
  install(node.mapped(), {{"op", "remove_breakpoint"}, {"serial", ++serial}, {"id", id}});
  publish(BreakpointChanged{BreakpointChanged::Change::removed, node.mapped().breakpoint});
}

void Session::State::learn(BreakpointId id, const json& status) {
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

void Session::State::pass_barriers() {
  const auto oldest =
      std::ranges::find_if(requests, [](auto& request) { return request.second.installs != 0; });
  std::erase_if(barriers, [&](const Barrier& barrier) {
    const bool passed = oldest == requests.end() || oldest->first > barrier.after;
    if (passed) call_back(barrier.client, barrier.passed);
    return passed;
  });
}

void Session::State::logged(const ThreadId& id, const json& event) {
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

std::vector<Breakpoint> Session::breakpoints() const {
  const Lock lock(state_->mutex);
  std::vector<Breakpoint> all;
  all.reserve(state_->breakpoints.size());
  for (const auto& [id, entry] : state_->breakpoints) all.push_back(entry.breakpoint);
  return all;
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
}  // namespace viceroy::session
