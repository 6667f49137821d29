#pragma once
#include <compare>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <map>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "os/fd.hpp"
#include "os/mapping.hpp"
#include "trace/record.hpp"

namespace viceroy::trace {
/// A place in a log: so many bytes of records into a part.
struct Position {
  std::uint32_t part = 0;
  std::uint64_t offset = 0;
  auto operator<=>(const Position&) const = default;
};

struct Limits {
  static constexpr std::uint64_t none = std::numeric_limits<std::uint64_t>::max();
  std::uint64_t budget = none;      // For this log.
  std::uint64_t host_quota = none;  // For all the logs under `host_directory`.
  std::filesystem::path host_directory;
};

/// A record did not fit in the log's `Limits`. The log is as it was before.
class OverLimit : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// What one actor has recorded, in memory-mapped files that outlive its process.
///
/// A log is a preamble, which is always kept, and numbered parts, which can be dropped whole. Each
/// is a chain of segments that start at one page and double. A record is in the log entirely or not
/// at all, at whatever instruction the process is killed. Disk is reserved before it is mapped, so
/// a full disk is a `std::system_error` and never a SIGBUS. One thread at a time may use a log.
class Log {
 public:
  Log(std::filesystem::path directory, Limits limits);

  /// Adds a record to the current part.
  void append(std::uint8_t kind, Fields fields) { append_to(current_, kind, fields); }
  void append_to_preamble(std::uint8_t kind, Fields fields) { append_to(preamble_, kind, fields); }
  /// Ends the current part and returns the next one's number. The first part is 1.
  std::uint32_t begin_part();
  /// Deletes a part other than the current one, and what `retire_part` has kept.
  void drop_part(std::uint32_t part);
  /// Like `drop_part`, but keeps its large files to be written again, within the limits. Writing
  /// over pages that are in memory is several times faster than getting new ones and freeing these.
  void retire_part(std::uint32_t part);

  /// Lets go of its open files and mappings. What has been written stays.
  void close();

  Position position() const { return {current_.part, current_.written}; }
  /// Bytes of disk held by the parts.
  std::uint64_t reserved() const { return reserved_; }

 private:
  /// The segment being filled in one part.
  struct Cursor {
    std::uint32_t part = 0;
    std::uint64_t expected = 0;  // The previous part's size: making a segment is slow.
    std::uint64_t written = 0;   // In the whole part.
    std::uint64_t used = 0;      // Of this segment.
    os::Fd file;
    os::Mapping mapping;
  };

  void append_to(Cursor& cursor, std::uint8_t kind, Fields fields);
  void grow(Cursor& cursor, std::uint64_t needed);
  void check_limits(std::uint64_t more);
  void remove_part(std::uint32_t part, bool keep_spares);
  void drop_spares();
  /// Moves a spare of at least `size` bytes to `path`, and sets `size`. Closed if there is none.
  os::Fd take_spare(const std::filesystem::path& path, std::uint64_t& size);

  std::filesystem::path directory_;
  Limits limits_;
  Cursor preamble_;
  Cursor current_{.part = 1};
  std::map<std::uint32_t, std::vector<std::uint64_t>> segment_sizes_;  // By part.
  std::multimap<std::uint64_t, std::filesystem::path> spares_;         // By size.
  std::uint64_t reserved_ = 0;
  std::uint64_t cleared_ = 0;  // The size that the host's quota last had room for.
};

/// The records of one segment, as they stood when it was opened.
struct Segment {
  std::uint32_t part = 0;  // 0 for the preamble.
  os::Fd file;             // Its lock keeps the writer from using the file again.
  os::Mapping mapping;
  std::string_view records;
};

/// A consistent view of the log in `directory`, in order, whether its writer is running, stopped or
/// dead.
std::vector<Segment> read_log(const std::filesystem::path& directory);
}  // namespace viceroy::trace
