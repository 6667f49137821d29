#include "host/recruiter.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <format>
#include <nlohmann/json.hpp>

#include "os/process.hpp"

namespace viceroy::host {
using namespace std::chrono_literals;
using nlohmann::json;
using transport::Greeted;
using wire::HostId;
using Seconds = std::chrono::duration<double>;

namespace {
constexpr auto greeting_patience = 3s;
/// A host that has been silent this long is asked directly whether its agent is still there. It is
/// also the shortest timeout, since a detour round a frozen parent takes two seconds.
constexpr int suspicious = 3s / tick;

constexpr auto starving = "; the controller has too many open files (see `ulimit -Hn`)";

int in_ticks(Seconds time) { return static_cast<int>(std::min(std::ceil(time / tick), 1e9)); }

/// An agent's answer is "refusal" if it will never serve this controller, "later" if it may, and
/// otherwise what was asked for.
json read_answer(const Greeted& greeted) {
  if (greeted.outcome == Greeted::Outcome::rejected) return {{"refusal", greeted.text}};
  if (greeted.outcome != Greeted::Outcome::answered) return {{"later", greeted.text}};
  const json answer = json::parse(greeted.text, nullptr, false);
  return answer.is_object() ? answer : json{{"refusal", "its answer makes no sense"}};
}
}  // namespace

Recruiter::Recruiter(os::EventLoop& loop, Cluster& cluster, std::filesystem::path directory,
                     std::string python)
    : loop_(loop), cluster_(cluster), directory_(std::move(directory)), python_(std::move(python)) {
  cluster_.on_tick = [this] { judge(); };
}

HostId Recruiter::attach(const json& request) {
  if (!board_) {
    key_ = request.at("key");
    versions_ = request.at("versions");
    board_.emplace(loop_, key_);
    board_->on_frame = [this](auto frame, const auto& caller) { cluster_.receive(frame, caller); };
    cluster_.connect(*board_);
  } else if (request.value("key", key_) != key_) {
    throw std::invalid_argument(
        "the cluster key has changed since this controller first used it; restart the controller");
  }
  const std::vector<std::string> addresses = request.at("addresses");
  const Seconds patience(request.at("patience").get<double>());
  const auto group = std::make_shared<Group>(Group{
      .first = cluster_.reserve(addresses),
      .undecided = addresses.size(),
      .deadline = os::Clock::now() + std::chrono::ceil<os::Clock::duration>(patience),
      .patience = patience,
      .timeout = std::max(suspicious, in_ticks(Seconds(request.at("timeout").get<double>())))});
  for (HostId host = group->first; const std::string& address : addresses) {
    group->members.push_back(cluster_.member(host));
    invite(group, host);
    if (request.at("local")) start_here(host, address);
    ++host;
  }
  return group->first;
}

void Recruiter::start_here(HostId host, const std::string& address) {
  const os::Fd settings = os::Fd::memory("viceroy-settings");
  const os::Fd null = os::Fd::open("/dev/null", O_RDWR);
  settings.write_all(
      json{{"endpoints", {address}}, {"key", key_}, {"versions", versions_}, {"parent", ::getpid()}}
          .dump());
  const os::Command command{std::filesystem::read_symlink("/proc/self/exe"),
                            {"viceroy-agent", directory_, python_, "3"},
                            os::environment()};
  children_[host] = os::spawn(command, {null.get(), null.get(), STDERR_FILENO, settings.get()});
}

void Recruiter::greet(HostId host, const std::string& address, json question,
                      std::function<void(const Greeted&)> done) {
  question.update({{"versions", versions_},
                   {"session", cluster_.terms().session},
                   {"host", host},
                   {"from", os::host_name()}});
  // Only a request to exit is not repeated.
  const auto patience = greeting_patience * (question["ask"] == "exit" ? 4 : 1);
  greetings_.run(
      [address, patience, key = key_, text = question.dump()] {
        return transport::greet(address, key, text, patience);
      },
      std::move(done));
}

void Recruiter::invite(const std::shared_ptr<Group>& group, HostId host) {
  const json question = {{"ask", "join"},
                         {"timeout", group->timeout + in_ticks(1s)},
                         {"patience", in_ticks(group->patience + 2 * greeting_patience)}};
  greet(host, cluster_.member(host).address, question, [=, this](const Greeted& greeted) {
    const json answer = read_answer(greeted);
    if (!answer.contains("later")) {
      Member& member = group->members.at(host - group->first);
      member.name = answer.value("name", "");
      member.endpoint = greeted.endpoint;
      member.nearby = answer.value("nearby", greeted.endpoint);
      if (const HostId before = answer.value("was", 0U))
        cluster_.mark_lost(before, "its host " + member.label() + " was attached again");
      if (!answer.contains("refusal")) keep_waiting(host, greeted.endpoint);
      return decide(*group, host, answer.value("refusal", ""));
    }
    if (os::Clock::now() < group->deadline && cluster_.fate(host) == nullptr)
      return loop_.after(children_.contains(host) ? 5ms : 100ms,
                         [=, this] { invite(group, host); });
    decide(*group, host,
           std::format("{} (tried for {:g} s, the setting host_spawn_ready_timeout)",
                       answer.value("later", ""), group->patience.count()));
  });
}

/// There are no heartbeats until all have joined, and another controller could take a silent one's.
void Recruiter::keep_waiting(HostId host, const std::string& endpoint) {
  loop_.after(1s, [=, this] {
    if (cluster_.joining(host))
      greet(host, endpoint, {{"ask", "check"}},
            [=, this](const Greeted&) { keep_waiting(host, endpoint); });
  });
}

void Recruiter::decide(Group& group, HostId host, const std::string& failure) {
  if (!failure.empty())
    cluster_.mark_lost(
        host, "its host " + cluster_.member(host).address + " could not be attached: " + failure);
  if (--group.undecided > 0) return;
  cluster_.admit(group.first, group.members);
  for (HostId each = group.first; each < group.first + group.members.size(); ++each)
    if (cluster_.fate(each) == nullptr) watched_[each] = {group.timeout};
  finish_waits();
}

void Recruiter::await(const std::vector<HostId>& hosts, Done done) {
  waits_.emplace_back(hosts, std::move(done));
  finish_waits();
}

void Recruiter::finish_waits() {
  std::erase_if(waits_, [this](const auto& wait) {
    json fates = json::array();
    for (const HostId host : wait.first) {
      if (cluster_.joining(host)) return false;
      if (const std::string* fate = cluster_.fate(host)) fates.push_back(*fate);
    }
    wait.second(fates.dump(-1, ' ', false, json::error_handler_t::replace));
    return true;
  });
}

void Recruiter::dismiss(const std::vector<HostId>& hosts, const Done& done) {
  const auto left = std::make_shared<std::size_t>(1);
  const auto one_less = [left, done] {
    if (--*left == 0) done("null");
  };
  for (const HostId host : hosts) {
    if (!watched_.contains(host)) continue;
    const Member& member = cluster_.member(host);
    if (!children_.contains(host)) {
      ++*left;
      greet(host, member.endpoint, {{"ask", "exit"}}, [one_less](const Greeted&) { one_less(); });
    }
    cluster_.mark_lost(host, "its host " + member.label() + " was shut down");
  }
  one_less();
}

void Recruiter::lost(HostId host) {
  watched_.erase(host);
  if (const auto child = children_.extract(host)) os::kill_group(child.mapped());
}

void Recruiter::reaped(pid_t pid, const std::string& how) {
  const auto found = std::ranges::find(children_, pid, &decltype(children_)::value_type::second);
  if (found == children_.end()) return;
  const HostId host = children_.extract(found).key();
  cluster_.mark_lost(host, "the agent of its host " + cluster_.member(host).label() + " " + how);
}

void Recruiter::judge() {
  std::vector<std::pair<HostId, int>> expired;
  for (const auto& [host, watch] : watched_)
    if (cluster_.silence(host) >= watch.timeout)
      expired.emplace_back(host, watch.timeout);
    else if (cluster_.silence(host) >= suspicious && !watch.checking)
      check(host);
  for (const auto& [host, timeout] : expired) {
    cluster_.bid_farewell(host, "its controller gave it up");  // It may only be frozen.
    cluster_.mark_lost(
        host, std::format("its host {} did not answer for {:g} s{}", cluster_.member(host).label(),
                          Seconds(timeout * tick).count(), board_->starved() ? starving : ""));
  }
}

void Recruiter::check(HostId host) {
  watched_.at(host).checking = true;
  greet(host, cluster_.member(host).endpoint, {{"ask", "check"}},
        [=, this](const Greeted& greeted) {
          if (!watched_.contains(host)) return;
          watched_.at(host).checking = false;
          const std::string label = cluster_.member(host).label();
          const json answer = read_answer(greeted);
          if (greeted.outcome == Greeted::Outcome::absent)
            cluster_.mark_lost(host, "the agent of its host " + label + " has died");
          else if (greeted.outcome == Greeted::Outcome::answered && answer.contains("refusal"))
            cluster_.mark_lost(host,
                               "its host " + label + " has left: " + answer.value("refusal", ""));
        });
}
}  // namespace viceroy::host
