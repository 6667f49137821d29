#pragma once
#include <future>
#include <map>
#include <memory>
#include <mutex>

#include "rdma/memory.hpp"
#include "rdma/protocol.hpp"

namespace viceroy::rdma {
/// The buffers that a process owns. For any thread.
class Registry {
 public:
  /// Keeps a buffer's memory alive.
  using Lease = std::shared_ptr<const Memory>;

  /// `keeper` holds the memory, and is released after the buffer's drop and its last lease.
  Key add(Memory memory, std::shared_ptr<void> keeper);
  /// Throws unless the buffer is there, and allows the claim.
  Lease lease(const Claim& claim) const;
  /// Refuses further leases. The result is ready once the keeper has been released.
  std::shared_future<void> drop(const Key& key);

 private:
  struct Entry {
    Lease memory;
    std::shared_future<void> released;
  };

  mutable std::mutex mutex_;
  std::map<Key, Entry> live_;
  std::map<Key, std::shared_future<void>> draining_;
};
}  // namespace viceroy::rdma
