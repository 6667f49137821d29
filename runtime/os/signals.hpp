#pragma once
#include <functional>
#include <initializer_list>

#include "os/event_loop.hpp"

namespace viceroy::os {
/// Has the loop call back for some signals. It blocks them, so make it before any thread that does
/// not.
class Signals {
 public:
  Signals(EventLoop& loop, std::initializer_list<int> signals, std::function<void(int)> callback);

 private:
  Fd fd_;
  EventLoop::Watch watch_;
};
}  // namespace viceroy::os
