#include "session/model.hpp"

#include <algorithm>

namespace viceroy::session {
RankSet without(const RankSet& ranks, const RankSet& removed) {
  RankSet rest;
  for (auto [begin, end] : ranks.runs()) {
    for (const auto& gap : removed.runs()) {
      rest.insert({begin, std::min(end, gap.begin)});
      begin = std::max(begin, gap.end);
    }
    rest.insert({begin, end});
  }
  return rest;
}

RankSet intersection(const RankSet& left, const RankSet& right) {
  return without(left, without(left, right));
}

Rank Mesh::count() const { return shape::Slice::dense(sizes).count(); }

std::string Mesh::coordinates(Rank rank) const {
  std::string text;
  for (std::size_t dim = sizes.size(); dim-- > 0; rank /= sizes[dim])
    text.insert(0,
                labels[dim] + "=" + std::to_string(rank % sizes[dim]) + (text.empty() ? "" : ","));
  return text;
}
}  // namespace viceroy::session
