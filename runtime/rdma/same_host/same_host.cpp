// The client copies straight between the two address spaces. The kernel allows that to whoever may
// ptrace the owner, and container runtimes often forbid the calls, so a real read decides.
#include "rdma/same_host/same_host.hpp"

#include <sys/prctl.h>
#include <sys/uio.h>

#include <algorithm>
#include <format>
#include <fstream>
#include <mutex>
#include <optional>

#include "os/large_copy.hpp"
#include "rdma/backend.hpp"
#include "rdma/cuda/staging.hpp"
#include "rdma/process.hpp"

namespace viceroy::rdma {
namespace {
/// What one call copies. Between calls the deadline and the owner's life are checked.
constexpr std::uint64_t kStripe = 1 << 20;
/// The kernel pins each page as it copies, so one thread is slower than `memcpy`.
constexpr std::uint64_t kMostThreads = 4;
constexpr std::uint64_t kBytesWorthAThread = 2 << 20;

struct Stripe {
  std::span<char> local;
  std::uintptr_t remote;
  bool write;
};

/// Returns an error number, or 0.
int move(pid_t owner, Stripe stripe) {
  while (!stripe.local.empty()) {
    const iovec local{stripe.local.data(), stripe.local.size()};
    const iovec remote{reinterpret_cast<void*>(stripe.remote), stripe.local.size()};
    const auto call = stripe.write ? ::process_vm_writev : ::process_vm_readv;
    const ssize_t count = call(owner, &local, 1, &remote, 1, 0);
    if (count <= 0) return count < 0 ? errno : EFAULT;
    stripe.local = stripe.local.subspan(static_cast<std::size_t>(count));
    stripe.remote += static_cast<std::size_t>(count);
  }
  return 0;
}

int yama_scope() {
  int scope = 0;
  std::ifstream("/proc/sys/kernel/yama/ptrace_scope") >> scope;
  return scope;
}

std::string explain_refusal(int code) {
  const char* remedy = yama_scope() > 1
                           ? "set kernel.yama.ptrace_scope to 1"
                           : "run both as one user, and in a container add --cap-add=SYS_PTRACE";
  return std::format("process_vm_readv is refused ({}); {}", describe_errno(code), remedy);
}

std::uint64_t threads_for(std::uint64_t bytes) {
  if (bytes < 2 * kBytesWorthAThread) return 1;
  return std::min<std::uint64_t>({bytes / kBytesWorthAThread, kMostThreads, os::usable_cpus()});
}

class Copier : public Session {
 public:
  explicit Copier(pid_t owner) : owner_(owner) {}

  void copy(Channel& channel, std::span<const Piece> pieces) override {
    const auto addresses = channel.receive_all<std::uintptr_t>(pieces.size());
    std::vector<Stripe> stripes;
    std::uint64_t bytes = 0;
    for (std::size_t index = 0; index < pieces.size(); ++index) {
      const auto& [memory, write] = pieces[index];
      if (memory.on_gpu()) {
        (write ? cuda::drain : cuda::fill)(memory, [&](std::uint64_t at, std::span<char> part) {
          move_checked(channel, {part, addresses[index] + at, write});
        });
        continue;
      }
      bytes += memory.size;
      for (std::uint64_t at = 0; at < memory.size; at += kStripe)
        stripes.push_back({{memory.data() + at, std::min(kStripe, memory.size - at)},
                           addresses[index] + at,
                           write});
    }
    move_all(channel, stripes, threads_for(bytes));
    channel.signal();
  }

 private:
  void move_checked(const Channel& channel, const Stripe& stripe) const {
    channel.check();  // While the connection is open, the pid is still the owner's.
    const int failure = move(owner_, stripe);
    if (failure == ESRCH) throw Error(Cause::gone, "its process has ended");
    if (failure != 0) throw Error(Cause::failed, "the copy failed: " + describe_errno(failure));
  }

  void move_all(const Channel& channel, const std::vector<Stripe>& stripes,
                std::uint64_t threads) const {
    std::mutex mutex;
    std::optional<Error> failure;
    // Each thread has a run of its own: neighbouring pages share a lock in the page table.
    const auto work = [&](std::uint64_t nth) {
      const std::size_t end = stripes.size() * (nth + 1) / threads;
      try {
        for (std::size_t index = stripes.size() * nth / threads; index < end; ++index)
          move_checked(channel, stripes[index]);
      } catch (const Error& error) {
        const std::lock_guard lock(mutex);
        failure = error;
      }
    };
    {
      std::vector<std::jthread> helpers;
      for (std::uint64_t nth = 1; nth < threads; ++nth)
        helpers.push_back(start_thread("rdma-stripe", [&work, nth] { work(nth); }));
      work(0);
    }
    if (failure) throw Error(*failure);
  }

  pid_t owner_;
};

class Lender : public Session {
 public:
  void copy(Channel& channel, std::span<const Piece> pieces) override {
    std::vector<std::uintptr_t> addresses;
    for (const Piece& piece : pieces) addresses.push_back(piece.memory.address);
    channel.send_all(addresses);
    channel.await_signal();
  }
};

/// Random bytes in the owner, and where they lie.
struct Probe {
  Key bytes{};
  std::uintptr_t address = 0;
};

int read_probe(pid_t owner, const Probe& probe) {
  Key seen{};
  const std::span bytes(reinterpret_cast<char*>(seen.data()), seen.size());
  const int failure = move(owner, {bytes, probe.address, false});
  return failure == 0 && seen != probe.bytes ? ESRCH : failure;
}

void fill_probe(Probe& probe) {
  fill_randomly(probe.bytes);
  probe.address = reinterpret_cast<std::uintptr_t>(probe.bytes.data());
}

class SameHost : public Backend {
 public:
  std::string_view name() const override { return "same_host"; }

  Availability probe(const std::string& /*card*/) const override {
    Probe probe;
    fill_probe(probe);
    // A process may always read itself, whatever Yama says of others.
    const int failure = yama_scope() > 1 ? EPERM : read_probe(::getpid(), probe);
    return {failure == 0, failure == 0 ? "process_vm_readv works" : explain_refusal(failure)};
  }

  bool handles(Placement placement) const override { return placement.owner_gpu == kHost; }

  std::string why_unusable(const Channel& channel, const std::string& /*card*/) const override {
    if (!channel.socket().is_local()) return "the owner is on another host";
    return channel.socket().peer_pid() > 0 ? "" : "the owner is in another PID namespace";
  }

  std::unique_ptr<Session> connect(Channel& channel, Placement /*placement*/,
                                   const std::string& /*card*/) const override {
    const pid_t owner = channel.socket().peer_pid();
    if (const int failure = read_probe(owner, channel.receive<Probe>()))
      throw Error(Cause::unsuitable, explain_refusal(failure));
    channel.signal();
    return std::make_unique<Copier>(owner);
  }

  std::unique_ptr<Session> accept(Channel& channel, Placement /*placement*/,
                                  const std::string& /*card*/) const override {
    Probe probe;
    fill_probe(probe);
    channel.send(probe);
    channel.await_signal();
    return std::make_unique<Lender>();
  }
};
}  // namespace

void admit_descendants_of(pid_t ancestor) {
  ::prctl(PR_SET_PTRACER, ancestor, 0, 0, 0);  // Fails without Yama, where it is not needed.
}

const Backend& same_host_backend() {
  static const auto* const backend = new SameHost;
  return *backend;
}
}  // namespace viceroy::rdma
