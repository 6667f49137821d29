#include "os/fd.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>

#include "os/error.hpp"

namespace viceroy::os {
Fd Fd::open(const std::filesystem::path& path, int flags, unsigned mode) {
  const std::string doing = "cannot open " + path.string();
  return Fd(check(::open(path.c_str(), flags | O_CLOEXEC, mode), doing));
}

Fd Fd::memory(const char* name) {
  return Fd(check(::memfd_create(name, MFD_CLOEXEC), "cannot create a file in memory"));
}

void Fd::reset(int fd) {
  if (fd_ >= 0) ::close(fd_);
  fd_ = fd;
}

void Fd::set_nonblocking() const {
  check(::fcntl(fd_, F_SETFL, ::fcntl(fd_, F_GETFL) | O_NONBLOCK), "fcntl");
}

void Fd::write_all(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(::write(fd_, bytes.data(), bytes.size()));
    bytes.remove_prefix(static_cast<std::size_t>(check(count, "write")));
  }
}

std::string Fd::read_all() const {
  std::string bytes;
  std::array<char, 16384> chunk;
  while (const ssize_t count = TEMP_FAILURE_RETRY(::read(fd_, chunk.data(), chunk.size())))
    bytes.append(chunk.data(), static_cast<std::size_t>(check(count, "read")));
  return bytes;
}

std::pair<Fd, Fd> make_pipe() {
  std::array<int, 2> ends{};
  check(::pipe2(ends.data(), O_CLOEXEC), "cannot create a pipe");
  return {Fd(ends[0]), Fd(ends[1])};
}
}  // namespace viceroy::os
