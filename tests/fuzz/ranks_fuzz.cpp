#include <cstdint>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "session/ranks.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using viceroy::session::parse_ranks;
  const std::vector<std::string> labels{"a", "gpus"};
  const std::vector<viceroy::shape::Rank> sizes{3, 50};
  viceroy::shape::RankSet ranks;
  try {
    ranks = parse_ranks({reinterpret_cast<const char*>(data), size}, labels, sizes);
  } catch (const std::invalid_argument&) {
    return 0;
  }
  const bool inside =
      !ranks.empty() && ranks.runs().front().begin >= 0 && ranks.runs().back().end <= 150;
  if (!inside || parse_ranks(ranks.to_string(), labels, sizes) != ranks) std::abort();
  return 0;
}
