#pragma once
#include <cstddef>
#include <cstdint>
#include <utility>

#include "os/fd.hpp"

namespace viceroy::os {
/// Owns a memory mapping of a file, which outlives the file's descriptor.
class Mapping {
 public:
  enum class Access : std::uint8_t { read, write, copy_on_write };

  Mapping() = default;
  Mapping(const Fd& file, std::size_t size, Access access, std::size_t offset = 0);
  Mapping(Mapping&& other) noexcept { *this = std::move(other); }
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Mapping();

  /// For a file of `size` bytes, mapped to write, that has been removed: makes it again with the
  /// same bytes, and maps that at the same address. Nothing may write meanwhile. Returns the file,
  /// at its end.
  Fd restore(const std::filesystem::path& path, std::size_t size);

  char* data() const { return data_; }
  std::size_t size() const { return size_; }

 private:
  char* data_ = nullptr;
  std::size_t size_ = 0;
};
}  // namespace viceroy::os
