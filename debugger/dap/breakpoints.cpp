#include "dap/breakpoints.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "dap/groups.hpp"
#include "session/scope.hpp"

namespace viceroy::dap {
using session::BreakpointSpec;
using State = session::Breakpoint::State;

namespace {
/// A rank that is frozen, or holds the GIL, must not hold up the editor too.
constexpr auto install_timeout = std::chrono::seconds(10);

BreakpointSpec common_fields(const Json& point) {
  return {.condition = text_field(point, "condition", ""),
          .hits = text_field(point, "hitCondition", ""),
          .log = text_field(point, "logMessage", "")};
}

bool same(const BreakpointSpec& one, const BreakpointSpec& other) {
  const auto fields = [](const BreakpointSpec& spec) {
    return std::tie(spec.file, spec.function, spec.on_error, spec.condition, spec.hits, spec.log);
  };
  return fields(one) == fields(other);
}

/// Empty if one of `meshes` has ranks in `scope`, or if there is no mesh of actors yet.
std::string why_no_rank(const session::Scope& scope, const std::vector<session::Mesh>& meshes) {
  std::string why;
  for (const session::Mesh& mesh : meshes) {
    if (mesh.id == session::controller_mesh) continue;
    try {
      if (!session::covered_ranks(scope, mesh, true).empty()) return {};
      if (why.empty()) why = "no mesh is named '" + scope.mesh + "' yet";
    } catch (const std::invalid_argument& error) {
      why = error.what();
    }
  }
  return why;
}
}  // namespace

void Breakpoints::set_in_source(Ticket ticket, const Json& arguments) {
  const Json& source = object_field(arguments, "source");
  const std::string file = sources_.file_of(source);
  std::vector<BreakpointSpec> specs;
  Json points = list_field(arguments, "breakpoints");
  if (!arguments.contains("breakpoints"))  // The protocol's older form.
    for (const Json& line : list_field(arguments, "lines")) points.push_back({{"line", line}});
  for (const Json& point : points) {
    BreakpointSpec& spec = specs.emplace_back(common_fields(point));
    spec.file = file;
    spec.line = static_cast<int>(integer_field(point, "line") - context_.editor.line_shift);
  }
  // By the client's name for it, since a cell's file name changes with its text.
  replace(ticket, "source " + text_field(source, "path", file), std::move(specs));
}

void Breakpoints::set_on_functions(Ticket ticket, const Json& arguments) {
  std::vector<BreakpointSpec> specs;
  for (const Json& point : list_field(arguments, "breakpoints"))
    specs.emplace_back(common_fields(point)).function = text_field(point, "name");
  replace(ticket, "functions", std::move(specs));
}

void Breakpoints::set_on_exceptions(Ticket ticket, const Json& arguments) {
  std::vector<BreakpointSpec> specs;
  for (const Json& filter : list_field(arguments, "filters"))
    specs.emplace_back().on_error = text_field({{"filter", filter}}, "filter");
  for (const Json& option : list_field(arguments, "filterOptions"))
    specs.emplace_back(common_fields(option)).on_error = text_field(option, "filterId");
  replace(ticket, "exceptions", std::move(specs));
}

void Breakpoints::stop_on_entry(const std::string& file) {
  install(
      lists_["entry"].emplace_back(Point{.asked = {.file = file, .line = 1, .temporary = true}}));
}

void Breakpoints::replace(Ticket ticket, const std::string& list,
                          std::vector<BreakpointSpec> specs) {
  std::vector<Point> old = std::exchange(lists_[list], {});
  for (BreakpointSpec& spec : specs) {
    // An editor sends a breakpoint that was moved back at its new line.
    const auto kept = std::ranges::find_if(old, [&](const Point& point) {
      return same(point.asked, spec) && point.state.state != State::refused &&
             (spec.line == point.asked.line || spec.line == point.state.spec.line);
    });
    if (kept == old.end()) {
      install(lists_[list].emplace_back(Point{.id = ++last_id_, .asked = std::move(spec)}));
    } else {
      lists_[list].push_back(std::move(*kept));
      old.erase(kept);
    }
  }
  for (const Point& point : old) uninstall(point);

  // A later request may replace the list before this one is answered.
  respond_when_installed(ticket, [this, list, points = lists_[list]] {
    Json described = Json::array();
    for (const Point& point : points) {
      const auto latest = std::ranges::find(lists_[list], point.id, &Point::id);
      if (latest != lists_[list].end()) latest->reported = true;
      described.push_back(describe(latest == lists_[list].end() ? point : *latest));
    }
    return Json{{"breakpoints", std::move(described)}};
  });
}

void Breakpoints::respond_when_installed(Ticket ticket, const std::function<Json()>& body) {
  const auto respond = [this, ticket, body] {
    if (context_.channel.is_open(ticket)) context_.channel.respond(ticket, body());
  };
  context_.session.when_installed(context_.client,
                                  [this, ticket, respond] { context_.post(ticket, respond); });
  context_.post(ticket, respond, install_timeout);
}

void Breakpoints::install(Point& point) {
  BreakpointSpec spec = point.asked;
  const auto [ranks, expression] = split_condition(spec.condition);
  spec.condition = expression;
  point.in_controller = 0;
  try {
    spec.scope = parse_scope(ranks.empty() ? chosen_ranks_ : ranks);
  } catch (const std::invalid_argument& error) {
    point.state = {.spec = spec, .state = State::refused, .message = error.what()};
    return;
  }
  // A replay has one rank, whichever it was in the job, and no controller's code.
  if (context_.replaying()) spec.scope = {.ranks = "0"};
  point.state = context_.session.add_breakpoint(context_.client, spec);
  point.missing_ranks = why_no_rank(spec.scope, context_.session.meshes());
  if (!context_.replaying() && ranks.empty() && !chosen_ranks_.empty()) {
    spec.scope = {.id = session::controller_mesh};
    point.in_controller = context_.session.add_breakpoint(context_.client, spec).id;
  }
}

void Breakpoints::uninstall(const Point& point) {
  // Another face of the debugger may have removed it.
  for (const auto& known : context_.session.breakpoints())
    if (known.id == point.state.id || known.id == point.in_controller)
      context_.session.remove_breakpoint(known.id);
}

void Breakpoints::choose_ranks(const std::string& text) {
  const session::Scope scope = parse_scope(text);
  chosen_ranks_ = scope.mesh.empty() && scope.ranks.empty() ? "" : text;
  for (auto& [list, points] : lists_) {
    for (Point& point : points) {
      if (point.asked.temporary || !split_condition(point.asked.condition).ranks.empty()) continue;
      const Json before = describe(point);
      uninstall(point);
      install(point);
      report_change(point, before);
    }
  }
}

void Breakpoints::update(const session::Breakpoint& changed) {
  for (auto& [list, points] : lists_) {
    for (Point& point : points) {
      if (point.state.id != changed.id) continue;
      const Json before = describe(point);
      point.state = changed;
      report_change(point, before);
    }
  }
}

void Breakpoints::check_ranks() {
  const auto meshes = context_.session.meshes();
  for (auto& [list, points] : lists_) {
    for (Point& point : points) {
      const Json before = describe(point);
      point.missing_ranks = why_no_rank(point.state.spec.scope, meshes);
      report_change(point, before);
    }
  }
}

void Breakpoints::report_change(const Point& point, const Json& before) {
  if (const Json after = describe(point); point.reported && after != before)
    context_.channel.notify("breakpoint", {{"reason", "changed"}, {"breakpoint", after}});
}

Json Breakpoints::describe(const Point& point) const {
  const auto& [id, owner, spec, state, message, stops] = point.state;
  const bool verified = state == State::verified && point.missing_ranks.empty();
  Json described{{"id", point.id}, {"verified", verified}};
  if (!point.asked.file.empty()) {
    described["line"] = spec.line + context_.editor.line_shift;
    // JupyterLab files breakpoints by this path. Other editors would move them to it.
    if (context_.options.one_thread) described["source"] = {{"path", point.asked.file}};
  }
  if (!verified) described["reason"] = state == State::refused ? "failed" : "pending";
  if (state == State::pending) described["message"] = "No rank has loaded this code yet.";
  if (!point.missing_ranks.empty())
    described["message"] = "It stops on no rank: " + point.missing_ranks + ".";
  if (!message.empty()) described["message"] = message;
  return described;
}

std::vector<const Breakpoints::Point*> Breakpoints::points_of(const session::Stop& stop) const {
  std::vector<const Point*> found;
  for (const auto& [list, points] : lists_)
    for (const Point& point : points)
      for (const session::BreakpointId id : stop.breakpoints)
        if (id == point.state.id || id == point.in_controller) found.push_back(&point);
  return found;
}

bool Breakpoints::caused(const session::Stop& stop) const { return !points_of(stop).empty(); }

Json Breakpoints::describe(const session::Stop& stop) const {
  Json body{{"reason", stop.reason}};
  if (stop.reason == "breakpoint()") body["reason"] = "breakpoint";
  if (stop.reason == "post-mortem") body["reason"] = "exception";
  for (const Point* point : points_of(stop)) {
    if (!point->asked.function.empty()) body["reason"] = "function breakpoint";
    if (point->asked.temporary) body["reason"] = "entry";
    if (point->reported) body["hitBreakpointIds"].push_back(point->id);
  }
  if (!stop.detail.empty()) body["text"] = stop.detail;
  if (stop.reason == "pause")
    body["description"] = stop.detail.empty() ? "Paused" : "Paused: " + stop.detail;
  return body;
}
}  // namespace viceroy::dap
