#pragma once
#include <span>
#include <string>
#include <vector>

#include "shape/slice.hpp"

namespace viceroy::shape {
/// Any set of ranks, kept as runs so that "all but one of 100,000" stays small.
class RankSet {
 public:
  struct Run {
    Rank begin;
    Rank end;
    auto operator<=>(const Run&) const = default;
  };

  RankSet() = default;
  explicit RankSet(std::span<const Rank> ranks);

  void insert(Rank rank) { insert(Run{rank, rank + 1}); }
  void insert(Run run);
  void merge(const RankSet& other);

  bool contains(Rank rank) const;
  bool empty() const { return runs_.empty(); }
  Rank count() const;
  /// Ascending, and neither touching nor empty.
  const std::vector<Run>& runs() const { return runs_; }
  std::vector<Rank> ranks() const;

  /// "0,1,3-7"
  std::string to_string() const;
  /// "rank 2", "ranks 0,1,3-7" or "no rank"
  std::string describe() const;

  auto operator<=>(const RankSet&) const = default;

 private:
  std::vector<Run> runs_;
};
}  // namespace viceroy::shape
