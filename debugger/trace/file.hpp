#pragma once
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "trace/record.hpp"

/// The `.vtrace` file: a header, then a stream of records cut into compressed blocks, each with a
/// checksum that also covers all before it. docs/trace-format.md has the layout.
namespace viceroy::trace {
inline constexpr std::uint32_t format_version = 2;  // Readers take each earlier one too.

/// Encodes a trace, handing its bytes to `sink` in order.
class Writer {
 public:
  using Sink = std::function<void(std::string_view)>;

  /// `release` is this Viceroy's version, which an older one will tell its user to install.
  Writer(Sink sink, std::string_view release, std::uint32_t version = format_version);

  void add(std::uint8_t kind, Fields fields);
  /// Adds records that are already encoded.
  void add_encoded(std::string_view records);
  /// For records of weights, from here on. Only long runs are shortened, at a disk's speed.
  void prefer_speed();
  /// Without this the trace reads as cut off.
  void finish();

 private:
  void write_block();

  Sink sink_;
  std::string pending_;
  std::string compressed_;
  std::uint64_t checksum_ = 0;
  int level_ = 1;  // Most bytes are floats, which no level shrinks much.
};

struct Record {
  std::uint8_t kind = 0;
  std::string body;  // For `split_fields`.
};

/// Decodes a trace from bytes that nobody vouches for, holding one block and one record at a time.
/// Everything here throws `Unusable` with the reason.
class Reader {
 public:
  /// Checks the header and every checksum, so a damaged trace is refused before any of it is used.
  /// `bytes` must outlive the reader. A record larger than `largest_record` is refused when met.
  Reader(std::string_view bytes, std::uint64_t largest_record);

  /// The next record, or nothing at the end. The first is the manifest.
  std::optional<Record> next();

 private:
  bool fill();
  void take(std::string& into, std::uint64_t size);

  std::string_view rest_;  // Blocks not yet decompressed.
  std::uint64_t largest_record_;
  std::string block_;
  std::size_t taken_ = 0;  // Of `block_`.
};
}  // namespace viceroy::trace
