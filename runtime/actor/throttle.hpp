#pragma once
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "actor/node.hpp"

namespace viceroy::actor {
/// Bounds what a process has queued at each slice of actors, and at each channel.
///
/// Every `stride` bytes it sends a fence the same way, and the sender may be only `window` bytes
/// ahead of the last fence that all receivers have reached. Light traffic never pays for this.
/// For any thread.
class Throttle {
 public:
  static constexpr std::uint64_t window = 64 << 20;
  static constexpr std::uint64_t stride = window / 8;
  /// What a queued message takes beyond its body.
  static constexpr std::uint64_t overhead = 1024;

  explicit Throttle(Node& node) : node_(node) {}

  struct Full {
    std::shared_ptr<Inbox> fence;  // To wait for before asking again.
    std::uint64_t queued = 0;      // Bytes.
  };

  /// Returns nothing if `message` may be posted now, and counts it. With `force` it may, and so may
  /// the rest of a stride: that is for receivers that wait for the sender.
  std::optional<Full> admit(const wire::Message& message, bool force = false);

 private:
  struct Flow {
    std::uint64_t unfenced = 0;
    std::uint64_t fenced = 0;
    bool forced = false;  // Until the next fence.
    std::deque<std::pair<std::shared_ptr<Inbox>, std::uint64_t>> fences;
  };

  void retire_fences(Flow& flow);

  Node& node_;
  std::mutex mutex_;
  std::map<std::vector<std::uint64_t>, Flow> flows_;
  std::size_t sweep_at_ = 1024;
};
}  // namespace viceroy::actor
