#pragma once
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "os/fd.hpp"

namespace viceroy::wire {
/// What a message carries: a pickle or a text, then its out-of-band buffers, in one block.
///
/// A large block is a file in memory. It passes between the processes of a host as a descriptor,
/// so it is written once for any number of ranks. Copies of a body share the block.
class Body {
 public:
  static constexpr std::uint64_t alignment = 64;
  static constexpr std::uint64_t largest_inline = 128 << 10;
  static constexpr std::uint64_t largest = std::uint64_t{1} << 40;
  using Sizes = std::vector<std::uint64_t>;

  /// The length of the block that holds parts of these sizes. Throws past `largest`.
  static std::uint64_t block_size(const Sizes& sizes);

  Body() = default;
  /// Copies the parts.
  explicit Body(std::span<const std::string_view> parts);
  explicit Body(std::string_view text) : Body(std::span(&text, 1)) {}
  /// Copies a block that was received.
  Body(Sizes sizes, std::string_view block);
  /// Takes a block that was received as a file.
  Body(Sizes sizes, os::Fd file);

  const Sizes& sizes() const { return sizes_; }
  std::uint64_t size() const { return size_; }
  bool is_inline() const { return size_ <= largest_inline; }
  /// The file of a body that is not inline, until `close_file`.
  const os::Fd& file() const { return *file_; }
  /// Maps the file and lets go of its descriptor, in the process where the message ends.
  void close_file();

  /// The block. What is written to it stays in this process.
  std::span<char> block() const;
  std::vector<std::span<char>> parts() const;
  /// The first part, or nothing.
  std::string_view text() const;

 private:
  void fill(std::span<const std::string_view> pieces);

  Sizes sizes_;
  std::uint64_t size_ = 0;
  std::shared_ptr<const os::Fd> file_;
  mutable std::shared_ptr<char> memory_;
};
}  // namespace viceroy::wire
