// Shows any memory, in order, as parts in host memory. A GPU's passes through pinned memory, where
// one part is copied while the caller works on another.
#pragma once
#include <cstdint>
#include <functional>
#include <span>

#include "rdma/memory.hpp"

namespace viceroy::rdma::cuda {
constexpr std::uint64_t kStagedPart = 2 << 20;

using Visit = std::function<void(std::uint64_t offset, std::span<char> part)>;

/// `read` takes the bytes out of each part.
void drain(const Memory& memory, const Visit& read);
/// `write` puts the bytes into each part. They have arrived when this returns.
void fill(const Memory& memory, const Visit& write);

/// Stands for the pinned memory that parts lie in, which is never freed.
std::shared_ptr<Allocation> staging_allocation();
}  // namespace viceroy::rdma::cuda
