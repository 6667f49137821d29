#include "ledger/ring.hpp"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <stdexcept>

#include "os/error.hpp"
#include "os/wall_clock.hpp"

namespace viceroy::ledger {
namespace {
constexpr std::uint64_t kMagic = 0x01'72'65'67'64'65'6c'56;  // "Vledger", then the version.

struct Header {
  std::uint64_t magic;
  std::uint64_t capacity;
  std::atomic<Ring::Id> cleared;  // Entries up to this one no longer count.
  std::atomic<Ring::Id> last;
};

struct Slot {
  std::atomic<Ring::Id> id;  // 0 while the entry is being replaced.
  Entry entry;
};

Header& header_of(const os::Mapping& mapping) { return *reinterpret_cast<Header*>(mapping.data()); }

Slot& slot_of(const os::Mapping& mapping, Ring::Id id) {
  auto* slots = reinterpret_cast<Slot*>(mapping.data() + sizeof(Header));
  return slots[id % header_of(mapping).capacity];
}
}  // namespace

Ring::Ring(const std::filesystem::path& path, std::uint32_t capacity) {
  if (capacity == 0) throw std::invalid_argument("a ring needs room for one entry");
  // A reader never sees a file without its header.
  const std::filesystem::path unfinished = path.string() + ".new";
  const os::Fd file = os::Fd::open(unfinished, O_RDWR | O_CREAT | O_TRUNC);
  const std::size_t size = sizeof(Header) + capacity * sizeof(Slot);
  if (const int error = ::posix_fallocate(file.get(), 0, static_cast<off_t>(size)))
    throw std::system_error(error, std::generic_category(), "no room for " + path.string());
  mapping_ = os::Mapping(file, size, os::Mapping::Access::write);
  header_of(mapping_).magic = kMagic;
  header_of(mapping_).capacity = capacity;
  std::filesystem::rename(unfinished, path);
}

Ring::Id Ring::add(Entry entry) {
  thread_local const pid_t thread = static_cast<pid_t>(::syscall(SYS_gettid));
  entry.thread = thread;
  entry.begun = os::seconds_since_epoch();
  Header& header = header_of(mapping_);
  const Id id = header.last.load(std::memory_order_relaxed) + 1;
  Slot& slot = slot_of(mapping_, id);
  slot.id.store(0, std::memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_release);
  slot.entry = entry;
  slot.id.store(id, std::memory_order_release);
  header.last.store(id, std::memory_order_release);
  return id;
}

Entry* Ring::find(Id id) {
  Slot& slot = slot_of(mapping_, id);
  return slot.id.load(std::memory_order_relaxed) == id ? &slot.entry : nullptr;
}

void Ring::set_state(Id id, State state, float device_seconds) {
  Entry* entry = find(id);
  if (entry == nullptr) return;
  // The wait is what takes time, and what a timeout counts.
  (state == State::waiting ? entry->begun : entry->ended) = os::seconds_since_epoch();
  entry->device_seconds = device_seconds;
  std::atomic_ref(entry->state).store(state, std::memory_order_release);
}

void Ring::set_sequence(Id id, std::uint64_t sequence) {
  if (Entry* entry = find(id)) entry->sequence = sequence;
}

void Ring::clear() { header_of(mapping_).cleared = header_of(mapping_).last.load(); }

std::vector<Entry> read_ring(const std::filesystem::path& path, std::size_t most) {
  if (!std::filesystem::exists(path)) return {};
  const auto refuse = [&] { return std::runtime_error(path.string() + " is not a whole ledger"); };
  const std::size_t size = std::filesystem::file_size(path);
  if (size < sizeof(Header) + sizeof(Slot)) throw refuse();
  const os::Mapping mapping(os::Fd::open(path, O_RDONLY), size, os::Mapping::Access::read);
  const Header& header = header_of(mapping);
  if (header.magic != kMagic || header.capacity != (size - sizeof(Header)) / sizeof(Slot))
    throw refuse();

  const Ring::Id cleared = header.cleared;
  const Ring::Id last = header.last;
  const Ring::Id count = std::min({last - cleared, header.capacity, std::uint64_t{most}});
  std::vector<Entry> entries;
  entries.reserve(count);
  for (Ring::Id id = last - count + 1; id <= last; ++id) {
    const Slot& slot = slot_of(mapping, id);
    Entry entry = slot.entry;
    std::atomic_thread_fence(std::memory_order_acquire);
    if (slot.id.load(std::memory_order_relaxed) != id) continue;
    // It ended during the copy.
    if (entry.state > State::waiting && entry.ended == 0) entry.state = State::waiting;
    entries.push_back(entry);
  }
  return entries;
}

double seconds_starved() {
  thread_local const os::Fd file(::open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC));
  std::array<char, 96> text{};  // Nanoseconds on a CPU, nanoseconds waiting for one, and slices.
  if (::pread(file.get(), text.data(), text.size() - 1, 0) <= 0) return 0;
  char* second = nullptr;
  std::strtoull(text.data(), &second, 10);
  return static_cast<double>(std::strtoull(second, nullptr, 10)) * 1e-9;
}
}  // namespace viceroy::ledger
