#pragma once
#include <atomic>
#include <cstdint>
#include <memory>

namespace viceroy::rdma {
/// Stands for memory that stays where it is for as long as this lives. Registrations are cached
/// under it and end with it, so whoever makes one destroys it before the memory is freed.
class Allocation {
 public:
  using Forget = void (*)(const Allocation*);

  Allocation() = default;
  Allocation(const Allocation&) = delete;
  ~Allocation() {
    if (const Forget forget = forget_) forget(this);
  }

  /// For the cache of registrations, which is called back at the end.
  void note_registered(Forget forget) { forget_ = forget; }
  bool registered() const { return forget_ != nullptr; }

 private:
  std::atomic<Forget> forget_ = nullptr;
};

/// In place of a GPU's ordinal.
constexpr int kHost = -1;

/// Bytes of this process.
struct Memory {
  std::uintptr_t address = 0;
  std::uint64_t size = 0;
  int gpu = kHost;
  std::uintptr_t stream = 0;  // On a GPU: the stream whose queued work a transfer must follow.
  bool writable = true;
  std::shared_ptr<Allocation> allocation;

  bool on_gpu() const { return gpu != kHost; }
  char* data() const { return reinterpret_cast<char*>(address); }
};
}  // namespace viceroy::rdma
