#include "session/fold.hpp"

#include <algorithm>
#include <string_view>
#include <unordered_map>

namespace viceroy::session {
std::vector<Group> fold(std::span<const std::pair<shape::Rank, std::string>> values) {
  std::vector<Group> groups;
  std::unordered_map<std::string_view, std::size_t> index_of;
  for (const auto& [rank, value] : values) {
    const auto [entry, is_new] = index_of.try_emplace(value, groups.size());
    if (is_new) groups.push_back({{}, value});
    groups[entry->second].ranks.insert(rank);
  }
  std::ranges::sort(groups, {}, [](const Group& group) {
    return std::pair(group.ranks.count(), group.ranks.runs().front().begin);
  });
  return groups;
}
}  // namespace viceroy::session
