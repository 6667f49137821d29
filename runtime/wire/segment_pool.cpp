#include "wire/segment_pool.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <optional>

#include "os/error.hpp"
#include "os/mapping.hpp"

namespace viceroy::wire {
namespace {
constexpr std::uint64_t pool_bytes = 256 << 20;
constexpr std::size_t pool_files = 8;

struct Segment {
  os::Fd file;
  os::Mapping mapping;
};

class Pool {
 public:
  static Pool& instance() {
    // Never destroyed, since other threads may send during exit. A forked child starts afresh, or
    // it would write to the files that its parent does.
    static Pool* pool = [] {
      ::pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
      return new Pool;
    }();
    return *pool;
  }

  std::optional<Segment> take(std::uint64_t size) {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find_if(segments_, [size](const Segment& segment) {
      return segment.mapping.size() >= size && segment.mapping.size() / 2 <= size &&
             ::flock(segment.file.get(), LOCK_EX | LOCK_NB) == 0;
    });
    if (found == segments_.end()) return std::nullopt;
    ::flock(found->file.get(), LOCK_UN);
    Segment segment = std::move(*found);
    segments_.erase(found);
    bytes_ -= segment.mapping.size();
    return segment;
  }

  void keep(Segment segment) {
    const std::lock_guard lock(mutex_);
    bytes_ += segment.mapping.size();
    segments_.push_front(std::move(segment));
    for (; bytes_ > pool_bytes || segments_.size() > pool_files; segments_.pop_back())
      bytes_ -= segments_.back().mapping.size();
  }

 private:
  std::mutex mutex_;
  std::deque<Segment> segments_;
  std::uint64_t bytes_ = 0;
};

Segment make_segment(std::uint64_t size) {
  os::Fd file = os::Fd::memory("viceroy-message");
  // Reserved first, so that running out of memory is an error and not a SIGBUS.
  os::check(TEMP_FAILURE_RETRY(::fallocate(file.get(), 0, 0, static_cast<off_t>(size))),
            "cannot reserve memory for a message");
  os::Mapping mapping(file, size, os::Mapping::Access::write);
  return {std::move(file), std::move(mapping)};
}
}  // namespace

os::Fd write_segment(std::uint64_t size, const std::function<void(char*)>& write) {
  std::optional<Segment> segment = Pool::instance().take(size);
  if (!segment) segment = make_segment(size);
  write(segment->mapping.data());
  os::Fd reader = os::Fd::open("/proc/self/fd/" + std::to_string(segment->file.get()), O_RDONLY);
  os::check(::flock(reader.get(), LOCK_SH), "flock");
  Pool::instance().keep(std::move(*segment));
  return reader;
}
}  // namespace viceroy::wire
