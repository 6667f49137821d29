#include "wire/body.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <stdexcept>

#include "os/error.hpp"
#include "os/large_copy.hpp"
#include "os/mapping.hpp"
#include "wire/codec.hpp"
#include "wire/segment_pool.hpp"

namespace viceroy::wire {
namespace {
std::uint64_t aligned(std::uint64_t offset) {
  return (offset + Body::alignment - 1) / Body::alignment * Body::alignment;
}

void lay_out(std::span<const std::string_view> pieces, char* block) {
  std::uint64_t end = 0;
  for (const std::string_view piece : pieces) {
    std::fill(block + end, block + aligned(end), 0);
    os::copy_in_parallel(piece, block + aligned(end));
    end = aligned(end) + piece.size();
  }
}
}  // namespace

std::uint64_t Body::block_size(const Sizes& sizes) {
  std::uint64_t end = 0;
  for (const std::uint64_t size : sizes) {
    if (size > largest || aligned(end) + size > largest)
      throw std::length_error("a message cannot hold more than 1 TiB");
    end = aligned(end) + size;
  }
  return end;
}

Body::Body(std::span<const std::string_view> parts) {
  sizes_.reserve(parts.size());
  for (const std::string_view part : parts) sizes_.push_back(part.size());
  size_ = block_size(sizes_);
  fill(parts);
}

Body::Body(Sizes sizes, std::string_view block)
    : sizes_(std::move(sizes)), size_(block_size(sizes_)) {
  if (block.size() != size_) throw Malformed("a message's body has the wrong length");
  fill(std::span(&block, 1));
}

Body::Body(Sizes sizes, os::Fd file)
    : sizes_(std::move(sizes)),
      size_(block_size(sizes_)),
      file_(std::make_shared<os::Fd>(std::move(file))) {
  struct stat status{};
  os::check(::fstat(file_->get(), &status), "fstat");
  if (static_cast<std::uint64_t>(status.st_size) < size_)
    throw Malformed("a message's file is shorter than its body");
}

void Body::fill(std::span<const std::string_view> pieces) {
  if (!is_inline()) {
    file_ = std::make_shared<os::Fd>(
        write_segment(size_, [pieces](char* block) { lay_out(pieces, block); }));
    return;
  }
  const auto storage = std::make_shared_for_overwrite<char[]>(size_ + alignment);
  const auto address = reinterpret_cast<std::uintptr_t>(storage.get());
  memory_ = {storage, storage.get() + (aligned(address) - address)};
  lay_out(pieces, memory_.get());
}

void Body::close_file() {
  block();
  file_.reset();
}

std::span<char> Body::block() const {
  if (!memory_ && file_) {
    const auto mapping =
        std::make_shared<os::Mapping>(*file_, size_, os::Mapping::Access::copy_on_write);
    memory_ = {mapping, mapping->data()};
  }
  return {memory_.get(), size_};
}

std::vector<std::span<char>> Body::parts() const {
  std::vector<std::span<char>> parts;
  std::uint64_t end = 0;
  for (const std::uint64_t size : sizes_) {
    parts.push_back(block().subspan(aligned(end), size));
    end = aligned(end) + size;
  }
  return parts;
}

std::string_view Body::text() const {
  return sizes_.empty() ? std::string_view() : std::string_view(block().data(), sizes_[0]);
}
}  // namespace viceroy::wire
