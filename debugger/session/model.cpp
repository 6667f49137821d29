#include "session/model.hpp"

namespace viceroy::session {
Rank Mesh::count() const { return shape::Slice::dense(sizes).count(); }

std::string Mesh::coordinates(Rank rank) const {
  std::string text;
  for (std::size_t dim = sizes.size(); dim-- > 0; rank /= sizes[dim])
    text.insert(0,
                labels[dim] + "=" + std::to_string(rank % sizes[dim]) + (text.empty() ? "" : ","));
  return text;
}
}  // namespace viceroy::session
