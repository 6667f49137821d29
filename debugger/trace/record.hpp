#pragma once
#include <bit>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace viceroy::trace {
static_assert(std::endian::native == std::endian::little, "traces are little-endian");

/// The kinds of record that native code reads or makes. The recorder numbers the rest; see
/// docs/trace-format.md.
inline constexpr std::uint8_t manifest_kind = 1;  // JSON. In a log, a patch to the manifest.
inline constexpr std::uint8_t gap_kind = 2;       // Records were dropped here.
inline constexpr std::uint8_t failure_kind = 3;   // JSON: an exception and its frames.
inline constexpr std::uint8_t message_kind = 20;
inline constexpr std::uint8_t return_kind = 21;
inline constexpr std::uint8_t collective_kind = 24;
inline constexpr std::uint8_t result_kind = 40;
inline constexpr std::uint8_t wanted_kind = 43;
/// Of `marshal`, for digests. What later versions write depends on reference counts.
inline constexpr int digest_version = 2;

/// A file that is no trace, a damaged one, or one that this build cannot read.
class Unusable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

using Fields = std::span<const std::string_view>;

/// A record is one word holding its kind and its body's size, then the body: for each field, one
/// word holding its size, then its bytes. Logs and traces share this encoding.
inline constexpr std::size_t word_size = sizeof(std::uint64_t);

inline std::uint64_t read_word(std::string_view bytes) {
  std::uint64_t word = 0;
  bytes.copy(reinterpret_cast<char*>(&word), word_size);
  return word;
}

inline std::uint8_t kind_of(std::uint64_t word) { return static_cast<std::uint8_t>(word); }
inline std::uint64_t body_size_of(std::uint64_t word) { return word >> 8; }

inline std::uint64_t encoded_size(Fields fields) {
  std::uint64_t size = word_size;
  for (const std::string_view field : fields) size += word_size + field.size();
  return size;
}

/// Hands the record to `write(std::string_view)` piece by piece, copying nothing.
template <typename Write>
void encode(std::uint8_t kind, Fields fields, Write&& write) {
  const auto write_word = [&](std::uint64_t word) {
    write(std::string_view(reinterpret_cast<const char*>(&word), word_size));
  };
  write_word((encoded_size(fields) - word_size) << 8 | kind);
  for (const std::string_view field : fields) {
    write_word(field.size());
    write(field);
  }
}

/// Views of the fields in a record's body. Throws `Unusable` unless they fill it exactly.
std::vector<std::string_view> split_fields(std::string_view body);

/// The XXH3 hash of `bytes`.
std::uint64_t hash(std::string_view bytes, std::uint64_t seed = 0);
}  // namespace viceroy::trace
