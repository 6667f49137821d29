#include "host/combiner.hpp"

namespace viceroy::host {
void Combiner::expect(const wire::Header& cast, std::size_t replies) {
  if (cast.combine == 0 || replies < 2) return;
  held_[{cast.reply_to, cast.reply_port}].expected = replies;
  if (std::exchange(timer_set_, true)) return;
  loop_.after(longest_hold, [this] {
    timer_set_ = false;
    release_all();
  });
}

void Combiner::add(wire::Message reply) {
  const auto found = held_.find({reply.header.to, reply.header.target});
  if (found == held_.end()) return release_(std::move(reply));
  const bool failed = reply.header.outcome != wire::Outcome::value;
  Held& held = found->second;
  held.replies.push_back(std::move(reply));
  if (!failed && held.replies.size() < held.expected) return;
  const auto complete = held_.extract(found);
  for (wire::Message& each : complete.mapped().replies) release_(std::move(each));
}

void Combiner::release_all() {
  for (auto& [key, held] : std::exchange(held_, {}))
    for (wire::Message& reply : held.replies) release_(std::move(reply));
}
}  // namespace viceroy::host
