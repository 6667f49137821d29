#include "dap/overview.hpp"

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

namespace viceroy::dap {
namespace {
using session::Rank;

/// The name of a state, and what tells it from others of that name.
using RankState = std::pair<std::string, std::string>;

std::string place(const std::string& file, int line) {
  return std::filesystem::path(file).filename().string() + ":" + std::to_string(line);
}

std::string shape_of(const session::Mesh& mesh) {
  if (is_script(mesh))
    return std::to_string(mesh.count()) + (mesh.count() == 1 ? " rank" : " ranks");
  std::string shape;
  for (std::size_t dim = 0; dim < mesh.sizes.size(); ++dim)
    shape += (dim ? " × " : "") + std::to_string(mesh.sizes[dim]) + " " + mesh.labels[dim];
  return shape;
}

Json describe(const Context& context, Threads& threads, const session::Mesh& mesh,
              const Json& activity) {
  const Json& readings =
      object_field(object_field(activity, "meshes"), std::to_string(mesh.id).c_str());
  std::map<Rank, session::Stop> stops;
  for (const auto& stop : threads.stops())
    if (stop.id.mesh == mesh.id) stops.try_emplace(stop.id.rank, stop);

  std::map<RankState, session::RankSet> states;
  for (Rank rank = 0; rank < mesh.count(); ++rank) {
    RankState state{"starting", ""};
    if (const auto reason = context.session.ended(mesh.id, rank)) {
      state = {"dead", *reason};
    } else if (stops.contains(rank)) {
      state = {"paused", where(stops[rank])};
    } else if (const auto found = readings.find(std::to_string(rank)); found != readings.end()) {
      const std::string endpoint = text_field(*found, "endpoint");
      state = {text_field(*found, "state"),
               is_script(mesh) || endpoint.empty() ? "" : "in " + endpoint};
      // It has resumed since, or is only answering a question.
      if (state.first == "paused") state.first = endpoint.empty() ? "idle" : "running";
    }
    states[state].insert(rank);
  }
  std::vector<std::pair<RankState, session::RankSet>> sorted(states.begin(), states.end());
  std::ranges::stable_sort(sorted, {}, [](const auto& entry) { return entry.second.count(); });

  Json groups = Json::array();
  for (const auto& [state, members] : sorted) {
    Json ranks = Json::array();
    for (const Rank rank : members.ranks()) {
      const auto thread = stops.contains(rank) ? stops[rank].id : session::ThreadId{mesh.id, rank};
      ranks.push_back({{"rank", rank},
                       {"threadId", threads.id_of(thread)},
                       {"coordinates", coordinates_of(mesh, rank)}});
    }
    groups.push_back(
        {{"state", state.first},
         {"tone", text_field(object_field(activity, "tones"), state.first.c_str(), "")},
         {"detail", state.second},
         {"label", members.describe()},
         {"ranks", std::move(ranks)}});
  }
  return {{"name", mesh.name},
          {"className", is_script(mesh) ? "" : mesh.class_name},
          {"shape", shape_of(mesh)},
          {"threadId", threads.id_of({mesh.id, Threads::whole_mesh})},
          {"groups", std::move(groups)}};
}

Json describe(const session::BreakpointSpec& spec) {
  std::string where = spec.on_error + " exceptions";
  if (!spec.function.empty()) where = spec.function;
  if (!spec.file.empty()) where = place(spec.file, spec.line);
  return {{"place", where},
          {"mesh", spec.scope.mesh},
          {"ranks", spec.scope.ranks},
          {"condition", spec.condition}};
}
}  // namespace

Json overview(const Context& context, Threads& threads, const Json& activity) {
  Json meshes = Json::array();
  Json others = Json::array();
  if (!context.replaying()) {
    for (const auto& mesh : context.session.meshes()) {
      if (mesh.id == session::controller_mesh) continue;
      meshes.push_back(describe(context, threads, mesh, activity));
    }
    for (const auto& point : context.session.breakpoints())
      if (point.owner != context.client) others.push_back(describe(point.spec));
  }
  return {{"meshes", std::move(meshes)}, {"otherBreakpoints", std::move(others)}};
}
}  // namespace viceroy::dap
