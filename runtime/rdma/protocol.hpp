// What a client asks of a buffer's owner, over a `Channel`.
//
// Memory is touched only under a lease. The owner grants leases for one batch of copies, and they
// last until the back end has finished with it or the connection closes. A dropped buffer gets no
// new lease and is released after its last one, so a stale handle reaches no memory.
//
// Any error ends the connection, and with it all that both ends have set up for it.
#pragma once
#include <array>
#include <compare>
#include <cstdint>
#include <string>

#include "rdma/channel.hpp"
#include "rdma/memory.hpp"

namespace viceroy::rdma {
/// Names a buffer among its owner's. It is random, so it is neither reused nor guessed.
using Key = std::array<unsigned char, 16>;

/// How to reach an owner.
struct Endpoint {
  Secret secret{};
  std::string name;  // Of its Unix socket.
  std::string host;  // Empty unless it listens on TCP.
  std::uint16_t port = 0;
};

/// Where the two ends of a copy lie. Each GPU is numbered as its own process sees it.
struct Placement {
  std::int32_t client_gpu = kHost;
  std::int32_t owner_gpu = kHost;
  auto operator<=>(const Placement&) const = default;
};

struct Request {
  enum class Kind : std::uint32_t {
    open,  // A session of `backends()[index]` for `placement`. The back end's own frames follow.
    copy,  // Through the connection's `index`th session. `count` claims follow.
    drop,  // The buffer `key`. The owner signals once nothing can touch its memory.
  };
  Kind kind{};
  std::uint32_t index = 0;
  std::uint32_t count = 0;
  Placement placement;
  Key key{};
};

/// Asks for a lease on the first `size` bytes of a buffer.
struct Claim {
  Key key{};
  std::uint64_t size = 0;
  std::uint64_t write = 0;
};

constexpr std::size_t kMostClaims = 1024;
}  // namespace viceroy::rdma
