#pragma once
#include <cstdint>
#include <functional>
#include <span>

#include "rdma/verbs/port.hpp"

namespace viceroy::rdma::verbs {
/// What each end of a connection must know of the other.
struct Address {
  Gid gid{};
  std::uint32_t queue_pair = 0;
  std::uint32_t first_packet = 0;
  std::uint32_t lid = 0;
  std::uint32_t mtu = 0;
  std::uint32_t largest_message = 0;
  std::uint32_t reads_at_once = 0;
  std::uint32_t infiniband = 0;
};

/// A one-sided read or write between registered memory, of any size.
struct Operation {
  std::uint64_t local = 0;
  std::uint32_t local_key = 0;
  std::uint64_t remote = 0;
  std::uint32_t remote_key = 0;
  std::uint64_t size = 0;
  bool write = false;
};

/// One end of a reliable connection. Setting up throws `Cause::unsuitable`.
class QueuePair {
 public:
  explicit QueuePair(Port port);

  const Port& port() const { return port_; }
  const Address& address() const { return address_; }
  void connect(const Address& peer);
  /// Calls `check` every so often, which may throw. After any exception the card has let go of the
  /// memory, and this is of no more use.
  void run(std::span<const Operation> operations, const std::function<void()>& check);

 private:
  void modify(ibv_qp_attr attributes, int mask);
  void post(const Operation& operation, std::uint64_t offset, std::uint32_t size);
  std::uint32_t reap();
  std::uint32_t await_completions(const std::function<void()>& check);

  Port port_;
  std::uint32_t depth_;
  Owned<ibv_comp_channel> events_;
  Owned<ibv_cq> completions_;
  Owned<ibv_qp> pair_;
  Address address_;
  std::uint32_t message_size_ = 0;
};
}  // namespace viceroy::rdma::verbs
