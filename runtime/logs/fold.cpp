#include "logs/fold.hpp"

#include <map>
#include <string_view>
#include <tuple>

namespace viceroy::logs {
std::vector<Entry> fold(std::vector<Entry> entries) {
  // Equal lines get one number, and each proc's lines are listed.
  std::map<std::tuple<wire::Id, wire::Id, int, std::string_view>, std::size_t> numbers;
  std::vector<std::size_t> number_of;
  std::map<std::pair<wire::Id, shape::Rank>, std::vector<std::size_t>> by_proc;
  for (const Entry& entry : entries) {
    by_proc[{entry.mesh, entry.ranks.runs().at(0).begin}].push_back(number_of.size());
    number_of.push_back(
        numbers.try_emplace({entry.mesh, entry.context, entry.stream, entry.text}, numbers.size())
            .first->second);
  }

  // Procs are aligned one by one with the result so far. A line joins the next equal one, and the
  // proc's lines that found none go just before it.
  std::vector<std::size_t> result;
  std::vector<std::size_t> ahead(numbers.size());
  for (const auto& [proc, lines] : by_proc) {
    std::vector<std::size_t> merged;
    std::vector<std::size_t> alone;
    auto next = result.begin();
    for (const std::size_t line : lines) {
      if (ahead[number_of[line]] == 0) {
        alone.push_back(line);
        continue;
      }
      for (; number_of[*next] != number_of[line]; ++next) {
        --ahead[number_of[*next]];
        merged.push_back(*next);
      }
      merged.insert(merged.end(), alone.begin(), alone.end());
      alone.clear();
      entries[*next].ranks.insert(proc.second);
      --ahead[number_of[line]];
      merged.push_back(*next++);
    }
    for (const std::size_t line : merged) ++ahead[number_of[line]];
    for (const std::size_t line : alone) ++ahead[number_of[line]];
    merged.insert(merged.end(), next, result.end());
    merged.insert(merged.end(), alone.begin(), alone.end());
    result = std::move(merged);
  }

  std::vector<Entry> folded;
  folded.reserve(result.size());
  for (const std::size_t line : result) folded.push_back(std::move(entries[line]));
  return folded;
}
}  // namespace viceroy::logs
