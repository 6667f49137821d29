#include "stacks/memory.hpp"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

namespace viceroy::stacks {
std::size_t Memory::fetch(Address from, void* into, std::size_t size) {
  if (!file_) {
    const iovec local{into, size};
    const iovec remote{reinterpret_cast<void*>(from), size};
    const ssize_t count = process_vm_readv(pid_, &local, 1, &remote, 1, 0);
    if (count >= 0) return count;
    if (errno != EPERM && errno != ENOSYS) return 0;
    const std::string path = "/proc/" + std::to_string(pid_) + "/mem";
    file_.reset(open(path.c_str(), O_RDONLY | O_CLOEXEC));
    if (!file_) throw Forbidden();
  }
  return std::max<ssize_t>(0, pread(file_.get(), into, size, static_cast<off_t>(from)));
}

void Memory::read(Address from, void* into, std::size_t size) {
  auto* next = static_cast<char*>(into);
  while (size > 0) {
    const std::size_t offset = from % block_size;
    auto& block = blocks_[from - offset];
    if (!block) {
      auto fresh = std::make_unique_for_overwrite<Block>();
      if (fetch(from - offset, fresh->data(), block_size) != block_size) throw Unreadable();
      block = std::move(fresh);
    }
    const std::size_t count = std::min(size, block_size - offset);
    std::memcpy(next, block->data() + offset, count);
    next += count;
    from += count;
    size -= count;
  }
}

std::string Memory::bytes(Address from, std::size_t size) {
  if (size > (std::size_t{1} << 26)) throw Unreadable();  // A length read from freed memory.
  std::string result(size, '\0');
  read(from, result.data(), size);
  return result;
}
}  // namespace viceroy::stacks
