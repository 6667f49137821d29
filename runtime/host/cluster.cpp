#include "host/cluster.hpp"

#include <fcntl.h>
#include <unistd.h>

#include "os/process.hpp"
#include "os/socket.hpp"

namespace viceroy::host {
using namespace std::chrono_literals;
using wire::HostId;

Cluster::Cluster(os::EventLoop& loop, std::vector<wire::Message>& arrivals,
                 std::filesystem::path directory, HostId self, Lost lost)
    : loop_(loop),
      arrivals_(arrivals),
      directory_(std::move(directory)),
      folder_(os::Fd::open(directory_, O_PATH | O_DIRECTORY)),
      self_(self),
      lost_(std::move(lost)) {
  if (self_ != 0) listen();
}

void Cluster::listen() {
  fabric_.emplace(endpoint(self_));
  watch_.emplace(loop_, fabric_->fd(), [this] { fabric_->receive(arrivals_); });
  loop_.after(0s, [this] { fabric_->receive(arrivals_); });
}

std::string Cluster::endpoint(HostId host) const {
  return "ipc://" + os::short_path(folder_, "fabric-" + std::to_string(host));
}

const std::string* Cluster::fate(HostId host) const {
  static const std::string unknown = "its host belongs to another controller";
  if (self_ == 0 && host >= next_) return &unknown;
  const auto found = fates_.find(host);
  return found == fates_.end() ? nullptr : &found->second;
}

void Cluster::send(HostId host, const wire::Message& message) {
  fabric_->send(endpoint(host), message);
}

void Cluster::mark_lost(HostId host, const std::string& why) {
  if (!fates_.emplace(host, why).second) return;
  members_.erase(host);
  if (fabric_) fabric_->forget(endpoint(host));
  lost_(host, why);
}

HostId Cluster::add_local_hosts(int count, std::chrono::seconds timeout) {
  if (!fabric_) {
    listen();
    check_pulses();
  }
  const HostId first = next_;
  const os::Fd null = os::Fd::open("/dev/null", O_RDWR);
  for (int i = 0; i < count; ++i, ++next_) {
    os::Command command{std::filesystem::read_symlink("/proc/self/exe"),
                        {"viceroy-agent", directory_, std::to_string(next_)}};
    for (char** entry = environ; *entry != nullptr; ++entry)
      command.environment.emplace_back(*entry);
    members_[next_] = {os::spawn(command, {null.get(), null.get(), STDERR_FILENO}), timeout};
  }
  return first;
}

std::vector<HostId> Cluster::live_hosts() const {
  std::vector<HostId> hosts;
  hosts.reserve(members_.size());
  for (const auto& [host, member] : members_) hosts.push_back(host);
  return hosts;
}

void Cluster::heard_from(HostId host) {
  if (const auto found = members_.find(host); found != members_.end()) found->second.silent = 0s;
}

/// Silence is counted in this agent's own ticks, so that suspending the machine loses no host.
void Cluster::check_pulses() {
  for (const HostId host : live_hosts()) {
    Member& member = members_.at(host);
    if (++member.silent > member.timeout)
      remove(host, "its host " + std::to_string(host) + " did not answer for " +
                       std::to_string(member.timeout.count()) + " s");
    else
      send(host, {.header = {.kind = wire::Kind::control, .to = {.host = host}}, .name = "ping"});
  }
  loop_.after(1s, [this] { check_pulses(); });
}

void Cluster::remove(HostId host, const std::string& why) {
  if (const auto found = members_.find(host); found != members_.end()) {
    os::kill_group(found->second.pid);
    mark_lost(host, why);
  }
}

void Cluster::reaped(pid_t pid, const std::string& how) {
  for (const HostId host : live_hosts())
    if (members_.at(host).pid == pid)
      mark_lost(host, "the agent of its host " + std::to_string(host) + " " + how);
}
}  // namespace viceroy::host
