#include "actor/throttle.hpp"

#include <algorithm>

namespace viceroy::actor {
namespace {
std::vector<std::uint64_t> flow_key(const wire::Message& message) {
  const wire::Header& header = message.header;
  if (!message.route) return {header.target, header.to.mesh, header.to.rank};
  const shape::Slice& ranks = message.route->ranks();
  std::vector<std::uint64_t> key{header.target, static_cast<std::uint64_t>(ranks.offset())};
  key.insert(key.end(), ranks.sizes().begin(), ranks.sizes().end());
  key.insert(key.end(), ranks.strides().begin(), ranks.strides().end());
  return key;
}
}  // namespace

std::optional<Throttle::Full> Throttle::admit(const wire::Message& message, bool force) {
  const std::lock_guard lock(mutex_);
  if (flows_.size() >= sweep_at_) {
    for (auto& [key, flow] : flows_) retire_fences(flow);
    std::erase_if(flows_, [](const auto& entry) { return entry.second.fences.empty(); });
    sweep_at_ = std::max(sweep_at_, 2 * flows_.size());
  }
  Flow& flow = flows_[flow_key(message)];
  if (flow.unfenced >= stride) {
    const bool to_port = message.header.kind == wire::Kind::reply;
    const wire::Header header{.kind = to_port ? wire::Kind::port_fence : wire::Kind::fence,
                              .target = message.header.target};
    const wire::Route route = message.route.value_or(wire::Route::to(message.header.to));
    flow.fences.emplace_back(node_.request({header, route}, false), flow.unfenced);
    flow.fenced += std::exchange(flow.unfenced, 0);
    flow.forced = false;
  }
  retire_fences(flow);
  flow.forced = flow.forced || force;
  if (flow.fenced >= window && !flow.forced) return Full{flow.fences.front().first, flow.fenced};
  flow.unfenced += message.body.size() + overhead;
  return std::nullopt;
}

void Throttle::retire_fences(Flow& flow) {
  for (; !flow.fences.empty(); flow.fences.pop_front()) {
    const auto& [fence, bytes] = flow.fences.front();
    while (node_.pop(*fence)) {
    }
    if (node_.remaining(*fence) > 0) return;
    node_.close(*fence);
    flow.fenced -= bytes;
  }
}
}  // namespace viceroy::actor
