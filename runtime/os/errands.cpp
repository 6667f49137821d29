#include "os/errands.hpp"

#include <deque>
#include <mutex>
#include <thread>
#include <vector>

namespace viceroy::os {
struct Errands::Shared {
  void work() {
    std::unique_lock lock(mutex);
    while (!waiting.empty()) {
      const Errand errand = std::move(waiting.front());
      waiting.pop_front();
      lock.unlock();
      auto done = errand();
      lock.lock();
      finished.push_back(std::move(done));
      bell.ring();
    }
    --threads;
  }

  std::vector<EventLoop::Callback> take_finished() {
    const std::lock_guard lock(mutex);
    bell.silence();
    return std::exchange(finished, {});
  }

  std::mutex mutex;
  std::deque<Errand> waiting;
  std::vector<EventLoop::Callback> finished;
  std::size_t threads = 0;
  Bell bell;
};

Errands::Errands(EventLoop& loop, std::size_t most)
    : most_(most), shared_(std::make_shared<Shared>()), watch_(loop, shared_->bell.fd(), [this] {
        for (const auto& done : shared_->take_finished()) done();
      }) {}

void Errands::start(Errand errand) {
  const std::lock_guard lock(shared_->mutex);
  if (shared_->threads < most_) {
    std::thread([shared = shared_] { shared->work(); }).detach();
    ++shared_->threads;
  }
  shared_->waiting.push_back(std::move(errand));
}
}  // namespace viceroy::os
