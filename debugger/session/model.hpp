#pragma once
#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "shape/rank_set.hpp"

/// What a debug session knows, as plain values.
namespace viceroy::session {
using shape::Rank;
using shape::RankSet;
using MeshId = std::int64_t;
using ClientId = std::int64_t;
using BreakpointId = std::int64_t;

RankSet without(const RankSet& ranks, const RankSet& removed);
RankSet intersection(const RankSet& left, const RankSet& right);

/// The controller's own threads are rank 0 of this mesh, which has no dimensions.
inline constexpr MeshId controller_mesh = 0;

/// A mesh of actors, as it was spawned.
struct Mesh {
  MeshId id = controller_mesh;
  std::string name;
  std::string class_name;
  std::vector<std::string> labels;
  std::vector<Rank> sizes;
  MeshId procs = -1;             // The proc mesh that it runs on.
  std::vector<Rank> proc_ranks;  // Where each of its ranks is in that one.

  Rank count() const;
  /// "hosts=1,gpus=3", which `parse_ranks` reads back.
  std::string coordinates(Rank rank) const;
};

struct ThreadId {
  MeshId mesh = controller_mesh;
  Rank rank = 0;
  /// 0 is the actor's own thread, or the controller's main one. A thread that it started, or a
  /// worker process, has its native id. -1 stands for the frames of a finished call.
  std::int64_t thread = 0;
  auto operator<=>(const ThreadId&) const = default;
};

/// A thread that is stopped.
struct Stop {
  ThreadId id;
  std::string thread_name;  // Empty for thread 0.
  /// "breakpoint", "breakpoint()", "step", "pause", "exception" or "post-mortem".
  std::string reason;
  /// For people: the exception, the value being returned, or the native call that it is inside.
  std::string detail;
  std::vector<BreakpointId> breakpoints;
  std::string file;  // Empty for an idle actor, whose one frame holds `self`.
  int line = 0;
  std::string function;
  std::int64_t serial = 0;  // Grows with each stop in the session.
  double since = 0;         // Seconds since the epoch.
};

/// Which actors a breakpoint is for. The default is all of them.
struct Scope {
  /// Actor meshes of this name, now and later, so a breakpoint outlives a cell that is run again.
  std::string mesh;
  /// Of the meshes that exist now, only this one.
  std::optional<MeshId> id;
  /// `id` is a proc mesh, and `ranks` are plain ranks of it.
  bool procs = false;
  /// As `parse_ranks` reads them. A mesh that lacks these ranks or dimensions is left out.
  std::string ranks;
};

struct BreakpointSpec {
  /// Give `file` and `line`, or `function`, or `on_error`. A relative file matches as a suffix.
  std::string file;
  int line = 0;
  std::string function;  // "step", "Trainer.step" or "package.module.Trainer.step".
  /// "uncaught" stops on an exception that leaves an endpoint or the controller's code, and
  /// "raised" on every exception as it first reaches the user's code.
  std::string on_error;
  Scope scope;
  std::string condition;
  /// "5" (the fifth hit alone), ">=5", ">5", "<5", "<=5" or "%5". Each rank counts for itself.
  std::string hits;
  /// Printed in place of stopping, with each {expression} filled in.
  std::string log;
  bool temporary = false;  // Stops each rank once.
  bool enabled = true;
};

struct Breakpoint {
  enum class State { pending, verified, refused };

  BreakpointId id = 0;
  ClientId owner = 0;
  BreakpointSpec spec;  // With `line` moved to one that has code.
  State state = State::pending;
  std::string message;  // Why it is refused, or the first error of its condition.
  std::int64_t stops = 0;
};

struct Stopped {
  Stop stop;  // Sent again, with no `Resumed` between, if the thread's place becomes better known.
};
struct Resumed {
  std::vector<ThreadId> threads;
  bool stepping = false;  // `Stopped`, `StepEnded` or `Ended` follows for each.
};
/// The step ran off the end of the user's code, and the thread runs on.
struct StepEnded {
  ThreadId thread;
};
/// An actor died or was stopped. Its stops are gone, and its queries have failed.
struct Ended {
  MeshId mesh;
  Rank rank;
  std::string reason;
  bool was_stopped = false;
};
struct MeshAdded {
  Mesh mesh;
};
struct BreakpointChanged {
  enum class Change { added, changed, removed };
  Change change;
  Breakpoint breakpoint;
};
/// A log message or, once for each breakpoint, its condition's error. Only the owner gets it.
struct Logged {
  ThreadId thread;
  BreakpointId breakpoint;
  std::string text;  // Without a final newline.
  bool error = false;
};
using Event =
    std::variant<Stopped, Resumed, StepEnded, Ended, MeshAdded, BreakpointChanged, Logged>;
}  // namespace viceroy::session
