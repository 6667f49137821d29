#pragma once
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

namespace viceroy::os {
/// Owns a file descriptor. All that are made here close on exec.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(other.release()) {}
  Fd& operator=(Fd&& other) noexcept {
    reset(other.release());
    return *this;
  }
  ~Fd() { reset(); }

  static Fd open(const std::filesystem::path& path, int flags, unsigned mode = 0600);
  /// An anonymous file in memory.
  static Fd memory(const char* name);

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  int release() { return std::exchange(fd_, -1); }
  void reset(int fd = -1);

  void set_nonblocking() const;
  void write_all(std::string_view bytes) const;
  /// Reads until the end of the file.
  std::string read_all() const;

 private:
  int fd_ = -1;
};

/// The end to read, then the end to write.
std::pair<Fd, Fd> make_pipe();
}  // namespace viceroy::os
