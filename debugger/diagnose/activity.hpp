#pragma once
#include <string>
#include <vector>

#include "diagnose/waits.hpp"

namespace viceroy::diagnose {
/// What a node is doing, where that is not waiting for another rank.
enum class Activity : std::uint8_t {
  idle,
  working,
  asleep,
  awaiting,  // An async endpoint is suspended.
  blocked,
  locked,
  polling,
  starved_of_data,  // A DataLoader's worker is blocked.
  holding_gil,
  stream_behind,  // Its Python has queued a collective that its stream has not reached.
};

Activity activity_of(const Job& job, const Node& node);
/// What follows "it is": "asleep at train.py:9 (...)".
std::string describe_activity(const Job& job, const Node& node);
/// The stacks that show it.
std::vector<std::string> stacks_of(const Job& job, const Node& node);

/// The exception that may have made `proc` fall behind `peer`: one that ended its last message, or
/// that it caught and the peer did not. As " It caught...", or empty.
std::string describe_error(const Job& job, const Proc& proc, const Proc& peer);
}  // namespace viceroy::diagnose
