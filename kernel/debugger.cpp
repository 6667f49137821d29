#include "debugger.hpp"

#include <utility>
#include <xeus/xhash.hpp>

namespace viceroy::kernel {
namespace {
constexpr std::uint32_t hash_seed = 0xc70f6907;
// JupyterLab shows a path as "Cell [3]" only if it has "ipykernel_" in it.
constexpr const char* path_prefix = "/viceroy-cell/ipykernel_";
constexpr const char* path_suffix = ".py";

nl::json member(const nl::json& object, const char* key, const nl::json& otherwise = {}) {
  return object.contains(key) ? object[key] : otherwise;
}

nl::json response(const nl::json& request, bool success) {
  return {{"seq", 0},
          {"type", "response"},
          {"request_seq", member(request, "seq", 0)},
          {"command", member(request, "command", "")},
          {"success", success},
          {"body", nl::json::object()}};
}
}  // namespace

std::string cell_path(const std::string& code) {
  const std::uint32_t hash = xeus::murmur2_x86(code.data(), code.size(), hash_seed);
  return path_prefix + std::to_string(hash) + path_suffix;
}

Debugger::Debugger(Backend backend, Publish publish)
    : backend_(std::move(backend)), publish_(std::move(publish)) {}

void Debugger::event(const nl::json& event) {
  const nl::json name = member(event, "event");
  const nl::json thread = member(member(event, "body"), "threadId");
  const std::lock_guard lock(mutex_);
  if (name == "stopped" && thread.is_number_integer()) stopped_ = {thread.get<std::int64_t>()};
  if (name == "continued") stopped_.clear();
  publish_(event);
}

nl::json Debugger::process_request_impl(const nl::json& /*header*/, const nl::json& request) {
  try {
    return answer(request);
  } catch (const std::exception& error) {
    nl::json refusal = response(request, false);
    refusal["message"] = error.what();
    return refusal;
  }
}

nl::json Debugger::answer(const nl::json& request) {
  const std::string command = request.at("command");
  if (command == "debugInfo") {
    nl::json reply = response(request, true);
    reply["body"] = info();
    return reply;
  }
  before(command);
  nl::json reply = response(request, true);
  reply.update(backend_(request));
  if (reply["success"] == true) after(command, member(request, "arguments"));
  return reply;
}

nl::json Debugger::info() {
  nl::json breakpoints = nl::json::array();
  for (const auto& [path, points] : breakpoints_)
    breakpoints.push_back({{"source", path}, {"breakpoints", points}});
  const std::lock_guard lock(mutex_);
  return {
      {"isStarted", started_},        {"hashMethod", "Murmur2"},
      {"hashSeed", hash_seed},        {"tmpFilePrefix", path_prefix},
      {"tmpFileSuffix", path_suffix}, {"breakpoints", breakpoints},
      {"stoppedThreads", stopped_},   {"richRendering", true},
      {"copyToGlobals", true},        {"exceptionPaths", nl::json::array({"Python Exceptions"})}};
}

void Debugger::before(const std::string& command) {
  // Not afterwards: by then the next stop may have been reported.
  static const std::set<std::string> resuming{"continue", "next", "stepIn", "stepOut",
                                              "disconnect"};
  const std::lock_guard lock(mutex_);
  if (resuming.contains(command)) stopped_.clear();
}

void Debugger::after(const std::string& command, const nl::json& arguments) {
  if (command == "initialize") started_ = true;
  if (command == "disconnect") {
    started_ = false;
    breakpoints_.clear();
  }
  if (const nl::json path = member(member(arguments, "source"), "path");
      command == "setBreakpoints" && path.is_string()) {
    breakpoints_[path] = member(arguments, "breakpoints", nl::json::array());
    std::erase_if(breakpoints_, [](const auto& entry) { return entry.second.empty(); });
  }
}
}  // namespace viceroy::kernel
