#pragma once
#include <memory>

#include "rdma/memory.hpp"
#include "rdma/verbs/port.hpp"

namespace viceroy::rdma::verbs {
struct Registration {
  std::shared_ptr<const Card> card;
  Owned<ibv_mr> region;
};

/// Registers `memory`, or finds that it has been. The registration is cached until the memory's
/// allocation ends, or locked memory runs short while nobody holds it. Peers may reach the memory
/// only if it is `lent`. A kind of memory that the card cannot reach is `Cause::unsuitable`.
std::shared_ptr<const Registration> registration_of(const std::shared_ptr<const Card>& card,
                                                    const Memory& memory, bool lent);
}  // namespace viceroy::rdma::verbs
