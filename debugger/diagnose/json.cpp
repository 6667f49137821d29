#include "diagnose/json.hpp"

#include <nlohmann/json.hpp>

#include "diagnose/diagnose.hpp"

using nlohmann::json;

namespace viceroy::ledger {
void to_json(json& json, const Entry& entry) {
  json = json::array({entry.sequence, entry.begun, entry.ended, entry.starved, entry.collecting,
                      entry.device_seconds, entry.subject, entry.site, entry.step, entry.peer,
                      entry.thread, entry.state, entry.on_device, entry.name.view(),
                      entry.detail.view()});
}

void from_json(const json& json, Entry& entry) {
  std::size_t next = 0;
  const auto read = [&](auto&... fields) { (json.at(next++).get_to(fields), ...); };
  std::string name;
  std::string detail;
  read(entry.sequence, entry.begun, entry.ended, entry.starved, entry.collecting,
       entry.device_seconds, entry.subject, entry.site, entry.step, entry.peer, entry.thread,
       entry.state, entry.on_device, name, detail);
  entry.name = decltype(entry.name)(name);
  entry.detail = decltype(entry.detail)(detail);
}
}  // namespace viceroy::ledger

namespace viceroy::diagnose {
namespace {
/// Reads a field, and leaves its default if it is absent or null.
template <typename Value>
void read(const json& object, const char* name, Value& value) {
  if (const auto found = object.find(name); found != object.end() && !found->is_null())
    found->get_to(value);
}

template <typename Value>
void read(const json& object, const char* name, std::optional<Value>& value) {
  if (object.contains(name) && !object.at(name).is_null()) read(object, name, value.emplace());
}

void read(const json& object, const char* name, RankSet& ranks) {
  for (const json& run : object.at(name)) ranks.insert(RankSet::Run{run.at(0), run.at(1)});
}
}  // namespace

#define VICEROY_READ_FIELD(field) read(object, #field, value.field);
#define VICEROY_READABLE(Type, ...)                                            \
  static void from_json(const json& object, Type& value) {                     \
    NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(VICEROY_READ_FIELD, __VA_ARGS__)) \
  }

NLOHMANN_JSON_SERIALIZE_ENUM(Doing, {{Doing::other, ""},
                                     {Doing::sleeping, "sleeping"},
                                     {Doing::pacing, "pacing"},
                                     {Doing::polling, "polling"},
                                     {Doing::locking, "locking"},
                                     {Doing::loading, "loading"}})
NLOHMANN_JSON_SERIALIZE_ENUM(Kind, {{Kind::missing_from_collective, "missing_from_collective"},
                                    {Kind::collective_mismatch, "collective_mismatch"},
                                    {Kind::call_cycle, "call_cycle"},
                                    {Kind::stuck, "stuck"},
                                    {Kind::straggler, "straggler"},
                                    {Kind::non_finite, "non_finite"},
                                    {Kind::replicas_differ, "replicas_differ"},
                                    {Kind::dead, "dead"},
                                    {Kind::frozen, "frozen"},
                                    {Kind::unreachable, "unreachable"},
                                    {Kind::paused, "paused"}})
// NOLINTBEGIN(bugprone-macro-parentheses)
VICEROY_READABLE(Frame, place, function, source, users, doing, guard, guard_tests_rank, loops)
VICEROY_READABLE(Site, frames, module, stand_in)
VICEROY_READABLE(Group, name, ranks, address, world_size, timeout)
VICEROY_READABLE(Thread, frames, native, holds_gil, stirred)
VICEROY_READABLE(Child, pid, thread)
VICEROY_READABLE(Call, mesh_id, method, ranks, seconds)
VICEROY_READABLE(Actor, mesh_id, mesh, rank, thread_id, endpoint, seconds, thread, call)
VICEROY_READABLE(Death, signal, code, time, peak_memory, oom_killer, shared_memory_free,
                 last_output, frames, native)
VICEROY_READABLE(Pause, mesh, rank, place, seconds)
VICEROY_READABLE(Parameter, name, shard, digest, norm)
VICEROY_READABLE(Ledger, collectives, groups, calls, samples, errors, alarms, transfers)
VICEROY_READABLE(Proc, mesh, rank, proc_mesh_id, proc_rank, host, now, unreachable, frozen,
                 computing, death, pause, actors, children, ledger, replica)
VICEROY_READABLE(Evidence, focus, patience, sites, groups, procs)
// NOLINTEND(bugprone-macro-parentheses)

std::string diagnose_json(const std::string& text) {
  const auto evidence = json::parse(text).get<Evidence>();
  const auto indices = [&](const Procs& procs) {
    json list = json::array();
    for (const Proc* proc : procs) list.push_back(proc - evidence.procs.data());
    return list;
  };
  json findings = json::array();
  for (const Finding& finding : diagnose(evidence))
    findings.push_back({{"kind", finding.kind},
                        {"culprits", indices(finding.culprits)},
                        {"victims", indices(finding.victims)},
                        {"message", finding.message},
                        {"details", finding.details}});
  return findings.dump();
}
}  // namespace viceroy::diagnose
