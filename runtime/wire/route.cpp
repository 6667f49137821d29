#include "wire/route.hpp"

#include <algorithm>
#include <ranges>
#include <stdexcept>
#include <utility>

namespace viceroy::wire {
using shape::Rank;

Route::Route(Id mesh, shape::Slice hosts, Rank per_host, shape::Slice ranks)
    : mesh_(mesh), hosts_(std::move(hosts)), per_host_(per_host), ranks_(std::move(ranks)) {
  if (per_host_ < 1 || per_host_ > shape::Slice::max_rank ||
      ranks_.at(ranks_.count() - 1) / per_host_ >= hosts_.count())
    throw std::invalid_argument("a route names ranks that its hosts do not have");
}

Route Route::to(const Address& address) {
  return {address.mesh, {address.host, {}, {}}, Rank{address.rank} + 1, {address.rank, {}, {}}};
}

Address Route::at(Rank index) const {
  const Rank rank = ranks_.at(index);
  return {mesh_, static_cast<HostId>(hosts_.at(rank / per_host_)),
          static_cast<std::uint32_t>(rank)};
}

Rank Route::first_index_from(Rank rank) const {
  const auto indices = std::views::iota(Rank{0}, ranks_.count());
  return *std::ranges::partition_point(indices, [&](Rank i) { return ranks_.at(i) < rank; });
}

Route::Span Route::span_of(HostId host) const {
  const auto position = hosts_.index_of(host);
  if (!position) return {host, 0, 0};
  return {host, first_index_from(*position * per_host_),
          first_index_from((*position + 1) * per_host_)};
}

std::vector<Route::Span> Route::spans() const {
  std::vector<Span> spans;
  for (Rank index = 0; index < ranks_.count(); index = spans.back().end)
    spans.push_back(span_of(at(index).host));
  return spans;
}
}  // namespace viceroy::wire
