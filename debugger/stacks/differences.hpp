#pragma once
#include <vector>

#include "stacks/tree.hpp"

namespace viceroy::stacks {
/// A place where some ranks spend more of their time than the rest do.
struct Difference {
  RankSet ranks;
  /// Outermost first. The last has line 0 if the time is spread over its function. Empty: idle.
  std::vector<Frame> frames;
  double share = 0;         // Of those ranks' samples, on average.
  double others_share = 0;  // The median among the other ranks.
};

/// Compares the ranks of a profile, and gives the largest difference first. One counts if it is a
/// tenth of a rank's time and too large to be the chance of sampling. It is named by the deepest
/// function or line that accounts for most of it.
std::vector<Difference> find_differences(const Merged& profile);
}  // namespace viceroy::stacks
