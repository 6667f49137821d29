#pragma once
#include <sys/types.h>

#include <array>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <unordered_map>

#include "os/fd.hpp"

namespace viceroy::stacks {
/// An address in another process.
using Address = std::uintptr_t;

/// What was expected is not at an address. The process changed it meanwhile, or has exited.
struct Unreadable : std::runtime_error {
  Unreadable() : std::runtime_error("its memory changed while it was read") {}
};

/// The system does not allow reading the process at all.
struct Forbidden : std::runtime_error {
  Forbidden() : std::runtime_error("the system forbids reading its memory") {}
};

/// Another process's memory, fetched in blocks that are kept until `forget`.
class Memory {
 public:
  explicit Memory(pid_t pid) : pid_(pid) {}

  void read(Address from, void* into, std::size_t size);
  std::string bytes(Address from, std::size_t size);
  template <typename Value>
  Value get(Address from) {
    Value value;
    read(from, &value, sizeof value);
    return value;
  }
  /// Reads past the kept blocks, as far as memory is mapped. Returns how many bytes that was.
  std::size_t fetch(Address from, void* into, std::size_t size);
  void forget() { blocks_.clear(); }

 private:
  static constexpr std::size_t block_size = 1024;  // Divides a page, so is mapped whole or not.
  using Block = std::array<char, block_size>;

  pid_t pid_;
  os::Fd file_;  // /proc/PID/mem, where a seccomp filter refuses process_vm_readv.
  std::unordered_map<Address, std::unique_ptr<Block>> blocks_;
};
}  // namespace viceroy::stacks
