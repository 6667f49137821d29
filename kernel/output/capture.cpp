#include "output/capture.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <tuple>

#include "os/error.hpp"

namespace viceroy::kernel {
namespace {
std::size_t unfinished_utf8(std::string_view text) {
  for (std::size_t have = 1; have <= std::min<std::size_t>(3, text.size()); ++have) {
    const std::size_t need = std::countl_one(static_cast<unsigned char>(text[text.size() - have]));
    if (need != 1) return need > have ? have : 0;
  }
  return 0;
}
}  // namespace

Capture::Capture(int descriptor)
    : descriptor_(descriptor),
      original_(os::check(fcntl(descriptor, F_DUPFD_CLOEXEC, 3), "saving a standard stream")) {
  std::tie(pipe_, writer_) = os::make_pipe();
  pipe_.set_nonblocking();
  os::check(dup2(writer_.get(), descriptor), "capturing a standard stream");
}

Capture::~Capture() { dup2(original_.get(), descriptor_); }

std::string Capture::read() {
  int waiting = 0;
  if (ioctl(pipe(), FIONREAD, &waiting) < 0 || waiting == 0) return {};
  std::string text(waiting, '\0');
  text.resize(std::max<ssize_t>(0, ::read(pipe(), text.data(), text.size())));
  text.insert(0, unfinished_);
  unfinished_ = text.substr(text.size() - unfinished_utf8(text));
  text.resize(text.size() - unfinished_.size());
  return text;
}
}  // namespace viceroy::kernel
