#include "host/zygote.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <sstream>

#include "os/error.hpp"
#include "os/socket.hpp"

namespace viceroy::host {
Zygote::Zygote(os::EventLoop& loop, const os::Command& command) {
  auto [mine, theirs] = os::make_socket_pair(SOCK_SEQPACKET);
  const os::Fd null = os::Fd::open("/dev/null", O_RDONLY);
  pid_ = os::spawn(command, {null.get(), errors_.get(), errors_.get(), theirs.get()});
  socket_ = std::move(mine);
  watch_ = std::make_unique<os::EventLoop::Watch>(loop, socket_.get(), [this] { read_answer(); });
}

Zygote::~Zygote() { os::kill_group(pid_); }

void Zygote::fork(Batch batch) {
  batches_.push_back(std::move(batch));
  if (batches_.size() == 1) send_front();
}

void Zygote::send_front() try {
  const os::Fd spec = os::Fd::memory("viceroy-spec");
  spec.write_all(batches_.front().spec);
  ::lseek(spec.get(), 0, SEEK_SET);
  std::vector<int> fds{spec.get()};
  for (const os::Fd& fd : batches_.front().fds) fds.push_back(fd.get());
  char byte = 'f';
  iovec piece{&byte, 1};
  // If the zygote has gone, its exit gives the better reason.
  if (os::send_with_fds(socket_, {&piece, 1}, fds, true) < 0 && errno != EPIPE &&
      errno != ECONNRESET)
    os::check(-1, "cannot reach the zygote");
} catch (const std::system_error& error) {
  finish_front({}, error.what());
}

void Zygote::read_answer() {
  std::array<char, 4096> packet{};
  const ssize_t count = ::recv(socket_.get(), packet.data(), packet.size() - 1, MSG_DONTWAIT);
  if (count <= 0 || batches_.empty()) return watch_->want(0);
  // "pid pid ... ; why the rest are missing"
  std::istringstream answer(packet.data());
  std::vector<pid_t> pids;
  for (pid_t pid = 0; answer >> pid;) pids.push_back(pid);
  finish_front(pids, answer.str().substr(answer.str().find(';') + 1));
}

void Zygote::finish_front(const std::vector<pid_t>& pids, const std::string& error) {
  const auto done = std::move(batches_.front().done);
  batches_.pop_front();
  if (!batches_.empty()) send_front();
  done(pids, error);  // Last, since it may lead to another `fork`, or to this zygote's end.
}

void Zygote::exited(const std::string& how) {
  pid_ = 0;
  ::lseek(errors_.get(), 0, SEEK_SET);
  const std::string output = errors_.read_all();
  const std::string error = "its interpreter " + how + (output.empty() ? "" : ":\n" + output);
  for (const Batch& batch : std::exchange(batches_, {})) batch.done({}, error);
}
}  // namespace viceroy::host
