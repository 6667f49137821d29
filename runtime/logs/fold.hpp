#pragma once
#include <string>
#include <vector>

#include "shape/rank_set.hpp"
#include "wire/route.hpp"

namespace viceroy::logs {
/// A line, and the ranks of one proc mesh that wrote it.
struct Entry {
  wire::Id mesh = 0;
  wire::Id context = 0;
  int stream = 1;
  std::string text;
  shape::RankSet ranks;
};

/// Joins equal lines of different ranks. Each entry given has one rank, and each rank's lines keep
/// their order.
std::vector<Entry> fold(std::vector<Entry> entries);
}  // namespace viceroy::logs
