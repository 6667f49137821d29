#include "rdma/cuda/staging.hpp"

#include <algorithm>
#include <mutex>
#include <vector>

#include "rdma/cuda/driver.hpp"
#include "rdma/process.hpp"

namespace viceroy::rdma::cuda {
namespace {
/// Freeing pinned memory waits for the whole GPU, so it is kept for the next transfer.
struct Pool {
  std::mutex mutex;
  std::vector<char*> idle;
  std::shared_ptr<Allocation> allocation = std::make_shared<Allocation>();
};

/// Room for two parts, on loan from the pool.
class Stage {
 public:
  explicit Stage(const Memory& memory) : size_(memory.size) {
    auto& pool = per_process<Pool>();
    const std::lock_guard lock(pool.mutex);
    if (pool.idle.empty()) {
      void* pinned = nullptr;
      check(driver().allocate_pinned(&pinned, 2 * kStagedPart, CU_MEMHOSTALLOC_PORTABLE),
            "allocate pinned memory");
      pool.idle.push_back(static_cast<char*>(pinned));
    }
    room_ = pool.idle.back();
    pool.idle.pop_back();
  }
  Stage(const Stage&) = delete;
  ~Stage() {
    auto& pool = per_process<Pool>();
    const std::lock_guard lock(pool.mutex);
    pool.idle.push_back(room_);
  }

  /// Empty past the end.
  std::span<char> part(std::uint64_t offset) const {
    return {room_ + offset % (2 * kStagedPart),
            std::min(kStagedPart, size_ - std::min(offset, size_))};
  }

 private:
  std::uint64_t size_;
  char* room_;
};

std::uintptr_t address_of(std::span<char> part) {
  return reinterpret_cast<std::uintptr_t>(part.data());
}
}  // namespace

void drain(const Memory& memory, const Visit& read) {
  if (!memory.on_gpu() || memory.size == 0) return read(0, {memory.data(), memory.size});
  const OnGpu scope(memory.gpu);
  const Stage stage(memory);
  const CopyStream stream;
  const auto fetch = [&](std::uint64_t offset) {
    stream.copy(address_of(stage.part(offset)), memory.address + offset, stage.part(offset).size());
  };
  fetch(0);
  for (std::uint64_t offset = 0; offset < memory.size; offset += kStagedPart) {
    stream.finish();
    fetch(offset + kStagedPart);
    read(offset, stage.part(offset));
  }
}

void fill(const Memory& memory, const Visit& write) {
  if (!memory.on_gpu() || memory.size == 0) return write(0, {memory.data(), memory.size});
  const OnGpu scope(memory.gpu);
  const Stage stage(memory);
  const CopyStream stream;
  for (std::uint64_t offset = 0; offset < memory.size; offset += kStagedPart) {
    const std::span<char> part = stage.part(offset);
    write(offset, part);
    stream.finish();  // The other half, which is written next.
    stream.copy(memory.address + offset, address_of(part), part.size());
  }
  stream.finish();
}

std::shared_ptr<Allocation> staging_allocation() { return per_process<Pool>().allocation; }
}  // namespace viceroy::rdma::cuda
