#include "actor/status.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <span>

#include "os/error.hpp"

namespace viceroy::actor {
namespace {
constexpr std::size_t file_size = StatusFile::slots * sizeof(ActorStatus);
}  // namespace

void ShortText::assign(std::string_view text) {
  std::size_t size = std::min(text.size(), bytes.size() - 1);
  while (size > 0 && size < text.size() && (text[size] & 0xC0) == 0x80) --size;
  bytes[text.copy(bytes.data(), size)] = 0;
}

StatusFile::StatusFile(const std::filesystem::path& proc_directory) {
  const os::Fd file = os::Fd::open(proc_directory / "status", O_RDWR | O_CREAT | O_TRUNC);
  file.write_all(std::string(file_size, 0));  // Takes the disk space now, not by a SIGBUS later.
  mapping_ = {file, file_size, os::Mapping::Access::write};
}

ActorStatus* StatusFile::claim(wire::Id mesh) {
  const std::span all(reinterpret_cast<ActorStatus*>(mapping_.data()), slots);
  const auto slot = std::ranges::find(all, 0, &ActorStatus::mesh);
  if (slot == all.end()) return nullptr;
  *slot = {.mesh = mesh};
  return &*slot;
}

std::vector<ActorStatus> read_status(const std::filesystem::path& proc_directory) {
  const os::Fd file(::open((proc_directory / "status").c_str(), O_RDONLY | O_CLOEXEC));
  const auto snapshot = [&file] {
    std::string bytes(file_size, 0);
    return ::pread(file.get(), bytes.data(), file_size, 0) > 0 ? bytes : std::string(file_size, 0);
  };
  // The writer takes no lock, so prefer a reading that holds still.
  std::string bytes = snapshot();
  for (int tries = 0; tries < 3; ++tries) {
    const std::string before = std::exchange(bytes, snapshot());
    if (bytes == before) break;
  }
  std::vector<ActorStatus> actors(StatusFile::slots);
  std::memcpy(static_cast<void*>(actors.data()), bytes.data(), file_size);
  std::erase_if(actors, [](const ActorStatus& actor) { return actor.mesh == 0; });
  return actors;
}
}  // namespace viceroy::actor
