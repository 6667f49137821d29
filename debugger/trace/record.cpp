#include "trace/record.hpp"

#include <xxhash.h>

namespace viceroy::trace {
std::vector<std::string_view> split_fields(std::string_view body) {
  constexpr std::size_t most_fields = 1 << 20;
  std::vector<std::string_view> fields;
  while (!body.empty()) {
    if (body.size() < word_size || read_word(body) > body.size() - word_size)
      throw Unusable("it is damaged: a field runs past the end of its record");
    if (fields.size() == most_fields)
      throw Unusable("it is damaged: a record has over a million fields");
    fields.push_back(body.substr(word_size, read_word(body)));
    body.remove_prefix(word_size + fields.back().size());
  }
  return fields;
}

std::uint64_t hash(std::string_view bytes, std::uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}
}  // namespace viceroy::trace
