#include "shape/rank_set.hpp"

#include <algorithm>

namespace viceroy::shape {
RankSet::RankSet(std::span<const Rank> ranks) {
  for (const Rank rank : ranks) insert(rank);
}

void RankSet::insert(Run run) {
  if (run.begin >= run.end) return;
  const auto first = std::ranges::lower_bound(runs_, run.begin, {}, &Run::end);
  auto last = first;
  for (; last != runs_.end() && last->begin <= run.end; ++last)
    run = {std::min(run.begin, last->begin), std::max(run.end, last->end)};
  runs_.insert(runs_.erase(first, last), run);
}

void RankSet::merge(const RankSet& other) {
  if (&other == this) return;
  for (const Run& run : other.runs_) insert(run);
}

bool RankSet::contains(Rank rank) const {
  const auto run = std::ranges::upper_bound(runs_, rank, {}, &Run::end);
  return run != runs_.end() && run->begin <= rank;
}

Rank RankSet::count() const {
  Rank total = 0;
  for (const auto& [begin, end] : runs_) total += end - begin;
  return total;
}

std::vector<Rank> RankSet::ranks() const {
  std::vector<Rank> all;
  for (const auto& [begin, end] : runs_)
    for (Rank rank = begin; rank < end; ++rank) all.push_back(rank);
  return all;
}

std::string RankSet::to_string() const {
  std::string text;
  for (const auto& [begin, end] : runs_) {
    if (!text.empty()) text += ',';
    text += std::to_string(begin);
    if (end - begin > 1) text += (end - begin == 2 ? ',' : '-') + std::to_string(end - 1);
  }
  return text;
}

std::string RankSet::describe() const {
  if (empty()) return "no rank";
  return (count() == 1 ? "rank " : "ranks ") + to_string();
}
}  // namespace viceroy::shape
