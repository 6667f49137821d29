#pragma once
#include <algorithm>
#include <array>
#include <cstdint>
#include <filesystem>
#include <string_view>
#include <vector>

#include "os/mapping.hpp"
#include "wire/route.hpp"

namespace viceroy::actor {
/// Text in a fixed space, cut to fit at a character's end.
struct ShortText {
  std::array<char, 56> bytes{};

  void assign(std::string_view text);
  std::string_view view() const {
    return {bytes.data(), static_cast<std::size_t>(std::ranges::find(bytes, 0) - bytes.begin())};
  }
};

/// What one actor is doing. It lies in a file, so the agent reads it without the proc's help.
struct ActorStatus {
  wire::Id mesh = 0;  // The actor mesh; 0 if the slot is free.
  std::uint32_t rank = 0;
  std::int32_t thread = 0;  // As the kernel numbers it.
  ShortText name;
  ShortText endpoint;  // Empty when idle.
  double since = 0;    // When that began, in seconds since the epoch.
  std::uint64_t queued = 0;
  std::uint64_t done = 0;
  double receiving_since = 0;  // When it began to wait for a channel's next value, if it does.

  /// The call out that the actor waits for, if `awaited_mesh` is not 0.
  wire::Id awaited_mesh = 0;
  wire::Id awaited_procs = 0;  // The proc mesh that it runs on.
  ShortText awaited_endpoint;
  std::uint64_t unanswered = 0;
  std::array<std::uint32_t, 16> unanswered_ranks{};  // The first of them, as ranks of the procs.
};

/// The writer's side of a proc's status file, which grows with the number of live actors. Those
/// beyond `most_slots` have no status.
class StatusFile {
 public:
  static constexpr std::size_t most_slots = 1 << 15;

  explicit StatusFile(const std::filesystem::path& proc_directory);
  /// A cleared slot, or null. Setting its `mesh` to 0 gives it back.
  ActorStatus* claim(wire::Id mesh);
  /// Makes the file again, after it was removed.
  void restore();

 private:
  std::filesystem::path path_;
  os::Fd file_;
  os::Mapping mapping_;    // Of `most_slots`, so that no slot ever moves.
  std::size_t slots_ = 0;  // In the file.
};

/// The actors of the proc that has this directory. Empty until it has started one.
std::vector<ActorStatus> read_status(const std::filesystem::path& proc_directory);
}  // namespace viceroy::actor
