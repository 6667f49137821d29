#include "rdma/registry.hpp"

namespace viceroy::rdma {
namespace {
struct Region {
  Region(Memory bytes, std::shared_ptr<void> holder)
      : memory(std::move(bytes)), keeper(std::move(holder)) {
    // Its own, so that no card can reach the memory after the drop, whoever else uses it.
    memory.allocation = std::make_shared<Allocation>();
  }
  Region(const Region&) = delete;
  ~Region() {
    memory.allocation.reset();
    keeper.reset();
    released.set_value();
  }

  Memory memory;
  std::shared_ptr<void> keeper;
  std::promise<void> released;
};

bool is_ready(const std::shared_future<void>& future) {
  return future.wait_for(Clock::duration::zero()) == std::future_status::ready;
}
}  // namespace

Key Registry::add(Memory memory, std::shared_ptr<void> keeper) {
  Key key;
  fill_randomly(key);
  const auto region = std::make_shared<Region>(std::move(memory), std::move(keeper));
  const std::lock_guard lock(mutex_);
  live_[key] = {Lease(region, &region->memory), region->released.get_future()};
  return key;
}

Registry::Lease Registry::lease(const Claim& claim) const {
  const std::lock_guard lock(mutex_);
  const auto found = live_.find(claim.key);
  if (found == live_.end()) throw Error(Cause::dropped, "it has been dropped");
  const Lease& memory = found->second.memory;
  if (claim.size > memory->size)
    throw Error(Cause::failed, "it has only " + std::to_string(memory->size) + " bytes");
  if (claim.write != 0 && !memory->writable) throw Error(Cause::failed, "it is read-only");
  return memory;
}

std::shared_future<void> Registry::drop(const Key& key) {
  Lease last;  // Destroyed after the lock, since deregistering takes a while.
  const std::lock_guard lock(mutex_);
  std::erase_if(draining_, [](const auto& entry) { return is_ready(entry.second); });
  if (auto entry = live_.extract(key)) {
    last = std::move(entry.mapped().memory);
    draining_[key] = entry.mapped().released;
  }
  if (const auto found = draining_.find(key); found != draining_.end()) return found->second;
  std::promise<void> long_ago;
  long_ago.set_value();
  return long_ago.get_future();
}
}  // namespace viceroy::rdma
