#pragma once
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "shape/rank_set.hpp"

namespace viceroy::session {
struct Group {
  shape::RankSet ranks;
  std::string value;
};

/// Groups ranks that gave equal values. The odd ones come first: groups ascend by size, and then
/// by their lowest rank.
std::vector<Group> fold(std::span<const std::pair<shape::Rank, std::string>> values);
}  // namespace viceroy::session
