#pragma once
#include <functional>
#include <map>
#include <utility>
#include <vector>

#include "os/event_loop.hpp"
#include "wire/message.hpp"

namespace viceroy::host {
/// Holds a host's replies to a cast until they are all in, so that the caller wakes once.
///
/// Nothing is held for long, and a failure not at all: ranks that wait for a failed peer may never
/// answer.
class Combiner {
 public:
  using Release = std::function<void(wire::Message)>;
  static constexpr std::chrono::milliseconds longest_hold{25};

  Combiner(os::EventLoop& loop, Release release) : loop_(loop), release_(std::move(release)) {}

  /// This many procs here are about to get `cast`.
  void expect(const wire::Header& cast, std::size_t replies);
  /// Releases `reply`, now or later.
  void add(wire::Message reply);
  bool idle() const { return held_.empty(); }
  /// Call before passing on anything that must not overtake a reply.
  void release_all();

 private:
  using Key = std::pair<wire::Address, wire::Id>;
  struct Held {
    std::size_t expected = 0;
    std::vector<wire::Message> replies;
  };

  os::EventLoop& loop_;
  Release release_;
  std::map<Key, Held> held_;
  bool timer_set_ = false;
};
}  // namespace viceroy::host
