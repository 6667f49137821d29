#pragma once
#include <cstdint>
#include <optional>
#include <vector>

#include "shape/slice.hpp"

namespace viceroy::wire {
using HostId = std::uint32_t;
using Id = std::uint64_t;

/// A process. Mesh 0 stands for the host's agent.
struct Address {
  Id mesh = 0;
  HostId host = 0;
  std::uint32_t rank = 0;
  auto operator<=>(const Address&) const = default;
};

/// The controller is the one proc of mesh 1, on host 0.
inline constexpr Address controller{.mesh = 1};

/// Some procs of a proc mesh, and where they are, in a size that does not grow with their number.
class Route {
 public:
  /// The positions in `ranks` that one host serves.
  struct Span {
    HostId host;
    shape::Rank begin;
    shape::Rank end;
  };

  /// Each of `hosts` runs `per_host` consecutive ranks of `mesh`, of which this selects `ranks`.
  Route(Id mesh, shape::Slice hosts, shape::Rank per_host, shape::Slice ranks);
  /// Just one proc, or one agent.
  static Route to(const Address& address);

  Id mesh() const { return mesh_; }
  const shape::Slice& hosts() const { return hosts_; }
  shape::Rank per_host() const { return per_host_; }
  const shape::Slice& ranks() const { return ranks_; }

  Address at(shape::Rank index) const;
  /// One for each host that has a selected proc, in order.
  std::vector<Span> spans() const;
  /// Empty if the host has none.
  Span span_of(HostId host) const;

  bool operator==(const Route&) const = default;

 private:
  shape::Rank first_index_from(shape::Rank rank) const;

  Id mesh_;
  shape::Slice hosts_;
  shape::Rank per_host_;
  shape::Slice ranks_;
};
}  // namespace viceroy::wire
