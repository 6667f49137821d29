#include "host/agent_server.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <iostream>
#include <nlohmann/json.hpp>

namespace viceroy::host {
namespace fs = std::filesystem;
using namespace std::chrono_literals;
using nlohmann::json;

namespace {
/// A controller that has been silent this long loses the host to one that asks for it.
constexpr int takeover_after = 3s / tick;
// A scheduler's SIGTERM reaches the controller too, which then asks what its ranks were doing.
constexpr auto sigterm_grace = 3s;
// An agent that a launcher holds ends with that anyway, so its ranks get time for a checkpoint.
constexpr auto checkpoint_grace = 25s;

std::string port_of(const std::string& endpoint) { return endpoint.substr(endpoint.rfind(':')); }
}  // namespace

AgentServer::AgentServer(const fs::path& base, std::string python, const json& settings)
    : python_(std::move(python)),
      versions_(settings.at("versions")),
      signals_(loop_, {SIGTERM, SIGINT, SIGHUP},
               [this](int signal) {
                 const auto grace = input_ ? checkpoint_grace : sigterm_grace;
                 exit("its agent got " + os::describe_signal(signal),
                      signal == SIGTERM ? grace : 0s);
               }),
      leftovers_(base, python_),
      folder_(base, "agent-"),
      connections_(loop_, settings.at("key")) {
  connections_.on_frame = [this](auto frame, const auto& caller) { take_frame(frame, caller); };
  connections_.on_refusal = [this] {
    if (os::Clock::now() < next_warning_) return;
    next_warning_ = os::Clock::now() + 1min;
    std::cerr << "viceroy agent: refused a peer that does not have the cluster key\n";
  };
  if (settings.value("exit_with_stdin", false)) {
    struct stat input{};
    if (::fstat(STDIN_FILENO, &input) != 0 ||
        !(S_ISFIFO(input.st_mode) || S_ISSOCK(input.st_mode) || ::isatty(STDIN_FILENO) != 0))
      throw std::invalid_argument("--exit-with-stdin needs a pipe or a terminal as standard input");
    input_.emplace(loop_, STDIN_FILENO, [this] {
      if (char byte = 0; ::read(STDIN_FILENO, &byte, 1) > 0) return;
      input_.reset();
      exit("its agent's launcher has ended");
    });
  }
  listen(settings);
  if (folder_.found_kept()) leftovers_.recover();

  const std::string name = settings.value("name", "");
  std::cout << "viceroy agent listening at "
            << (name.empty() ? endpoint_ : "tcp://" + name + port_of(endpoint_)) << '\n'
            << std::flush;
}

AgentServer::~AgentServer() {
  std::error_code ignored;
  if (endpoint_.starts_with("ipc://") && endpoint_[6] != '@')
    fs::remove(endpoint_.substr(6), ignored);
}

void AgentServer::listen(const json& settings) {
  const std::vector<std::string> endpoints = settings.at("endpoints");
  for (const std::string& endpoint : endpoints) {
    try {
      endpoint_ = connections_.listen(endpoint);
      break;
    } catch (const std::system_error& error) {
      if (error.code() != std::errc::address_in_use) throw;
    }
  }
  if (endpoint_.empty())
    throw std::runtime_error((endpoints.size() == 1
                                  ? endpoints[0] + " is in use"
                                  : "every port from " + endpoints[0] + " to " +
                                        port_of(endpoints.back()).substr(1) + " is in use") +
                             " on " + os::host_name() +
                             ". Give another port, a range such as 22222-22299, or 0 for any");
  if (settings.contains("nearby"))
    nearby_ = "tcp://" + settings.value("nearby", "") + port_of(endpoint_);
}

void AgentServer::run() {
  while (agent_ || !exiting_)
    if (agent_)
      serve();
    else
      loop_.poll(!connections_.receive_pending());
}

void AgentServer::serve() {
  try {
    const os::EventLoop::Watch nested(agent_->loop(), loop_.fd(), [this] { loop_.poll(false); });
    end_reason_ = agent_->run();
  } catch (const std::exception& error) {
    end_reason_ = std::string("its agent failed: ") + error.what();
    std::cerr << "viceroy agent: " << error.what() << '\n';
    agent_->cluster().leave(end_reason_);
  }
  previous_ = agent_->cluster().membership();
  agent_.reset();
  const bool was_recovering = leftovers_.is_recovering();
  os::kill_descendants();
  leftovers_.take(folder_.path() / "session");
  if (was_recovering && !leftovers_.is_recovering()) leftovers_.recover();  // It was killed too.
  std::error_code ignored;
  fs::remove_all(folder_.path() / "session", ignored);
  connections_.disconnect();
}

void AgentServer::exit(const std::string& why, os::Clock::duration grace) {
  exiting_ = true;
  if (agent_)
    agent_->loop().after(agent_->has_procs() ? grace : 0s, [=, this] { agent_->stop(why); });
}

/// A query is JSON in every version, so that agents of any two can tell that they differ.
void AgentServer::take_frame(std::string_view frame, const std::string& caller) {
  if (!frame.starts_with('{')) {
    if (agent_) agent_->cluster().receive(frame, caller);
    return;
  }
  json reply;
  try {
    reply = answer(json::parse(frame));
  } catch (const std::exception& error) {
    reply = {{"refusal", std::string("its agent failed: ") + error.what()}};
  }
  connections_.answer(caller, reply.dump(-1, ' ', false, json::error_handler_t::replace));
}

json AgentServer::answer(const json& question) {
  if (const std::string theirs = question.at("versions"); theirs != versions_)
    return {{"refusal", "its agent has " + versions_ + ", and the controller " + theirs +
                            ". Install the same on both"}};
  const auto asks = [&](const Membership& membership) {
    return question.at("session") == membership.session && question.at("host") == membership.host;
  };
  const bool serving = agent_ && asks(agent_->cluster().membership());
  // The goodbye may overtake the request to exit.
  if (question.at("ask") == "exit" && (agent_ ? serving : asks(previous_)))
    exit("it was shut down");
  json reply = json::object();
  if (!serving && question.at("ask") != "join")
    return {{"refusal", asks(previous_) ? end_reason_ : "its agent was restarted"}};
  if (serving)
    agent_->cluster().reset_join_timeout();
  else
    reply = join(question);
  reply["name"] = os::host_name();
  if (!nearby_.empty()) reply["nearby"] = nearby_;
  return reply;
}

json AgentServer::join(const json& question) {
  const Membership membership{question.at("session"), question.at("host"), question.at("timeout"),
                              question.at("patience")};
  if (exiting_) return {{"later", "its agent is exiting"}};
  if (agent_) {
    const Cluster& cluster = agent_->cluster();
    const bool same = cluster.membership().session == membership.session;
    // A controller that was cut off has given those procs up, and asks as another would.
    const bool is_silent = cluster.controller_silence() >= takeover_after;
    if (same && !is_silent && agent_->has_procs())
      return {{"refusal", "it is attached already, and has procs; use that mesh, or stop them"}};
    if (same || is_silent)
      agent_->stop(same ? "it was attached again" : "another controller has taken it");
    return {{"later", "its agent is serving another controller, on " + controller_}};
  }
  controller_ = question.at("from");
  // Agents that share a machine, as stand-ins for hosts, need names of their own.
  const auto suffix = endpoint_.starts_with("ipc") ? "/" + std::to_string(membership.host) : "";
  agent_.emplace(Agent::Settings{folder_, folder_.path() / "session", python_,
                                 os::host_name() + suffix, membership});
  agent_->cluster().connect(connections_);
  return {{"was", previous_.session == membership.session ? previous_.host : 0}};
}
}  // namespace viceroy::host
