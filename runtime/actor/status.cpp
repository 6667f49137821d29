#include "actor/status.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <span>
#include <utility>

namespace viceroy::actor {
namespace {
constexpr std::size_t slots_added = 16;
}  // namespace

void ShortText::assign(std::string_view text) {
  std::size_t size = std::min(text.size(), bytes.size() - 1);
  while (size > 0 && size < text.size() && (text[size] & 0xC0) == 0x80) --size;
  bytes[text.copy(bytes.data(), size)] = 0;
}

StatusFile::StatusFile(const std::filesystem::path& proc_directory)
    : path_(proc_directory / "status"),
      file_(os::Fd::open(path_, O_RDWR | O_CREAT | O_TRUNC)),
      mapping_(file_, most_slots * sizeof(ActorStatus), os::Mapping::Access::write) {}

ActorStatus* StatusFile::claim(wire::Id mesh) {
  const std::span all(reinterpret_cast<ActorStatus*>(mapping_.data()), most_slots);
  const auto used = all.first(slots_);
  const auto slot = std::ranges::find(used, 0, &ActorStatus::mesh) - used.begin();
  if (std::cmp_equal(slot, most_slots)) return nullptr;
  if (std::cmp_equal(slot, slots_)) {
    // Takes the disk space now, not by a SIGBUS later.
    file_.write_all(std::string(slots_added * sizeof(ActorStatus), 0));
    slots_ += slots_added;
  }
  all[slot] = {.mesh = mesh};
  return &all[slot];
}

void StatusFile::restore() { file_ = mapping_.restore(path_, slots_ * sizeof(ActorStatus)); }

std::vector<ActorStatus> read_status(const std::filesystem::path& proc_directory) {
  const os::Fd file(::open((proc_directory / "status").c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) return {};
  const auto snapshot = [&file] {
    ::lseek(file.get(), 0, SEEK_SET);
    return file.read_all();
  };
  // The writer takes no lock, so prefer a reading that holds still.
  std::string bytes = snapshot();
  for (int tries = 0; tries < 3; ++tries) {
    const std::string before = std::exchange(bytes, snapshot());
    if (bytes == before) break;
  }
  std::vector<ActorStatus> actors(bytes.size() / sizeof(ActorStatus));
  bytes.copy(reinterpret_cast<char*>(actors.data()), actors.size() * sizeof(ActorStatus));
  std::erase_if(actors, [](const ActorStatus& actor) { return actor.mesh == 0; });
  return actors;
}
}  // namespace viceroy::actor
