#include "dap/context.hpp"

#include <nlohmann/json.hpp>

namespace viceroy::dap {
Ticket Channel::open(Envelope request) {
  open_[++last_ticket_] = std::move(request);
  return last_ticket_;
}

void Channel::respond(Ticket ticket, const Json& body) {
  if (auto found = open_.extract(ticket)) send(response(found.mapped(), body));
}

void Channel::refuse(Ticket ticket, const std::string& why) {
  if (auto found = open_.extract(ticket)) send(error_response(found.mapped(), why));
}

void Channel::refuse_all(const std::string& why) {
  while (!open_.empty()) refuse(open_.begin()->first, why);
}

void Channel::notify(const std::string& name, const Json& body) { send(event(name, body)); }

void Channel::print(const std::string& category, const std::string& text) {
  notify("output", {{"category", category}, {"output", text}});
}

void Channel::send(Json message) {
  message["seq"] = ++last_seq_;
  send_(message);
}

void Context::post(Ticket ticket, std::function<void()> task, Clock::duration delay) const {
  auto guarded = [ticket, task = std::move(task), attached = attached, &channel = channel] {
    try {
      if (*attached) task();
    } catch (const std::exception& error) {
      if (ticket == no_request) channel.print("stderr", std::string(error.what()) + "\n");
      channel.refuse(ticket, error.what());
    }
  };
  worker.post(std::move(guarded), delay);
}

void Context::ask(Ticket ticket, const session::ThreadId& thread, const Json& question,
                  std::function<Json(const Json&)> convert) const {
  auto answered = [this, ticket, convert = std::move(convert)](const auto&, const Json& answer) {
    post(ticket, [this, ticket, convert, answer] {
      if (const std::string output = text_field(answer, "output", ""); !output.empty())
        channel.print("stdout", output);
      if (answer.contains("error")) throw std::runtime_error(text_field(answer, "error"));
      channel.respond(ticket, convert(answer));
    });
  };
  session.query(client, {thread}, question, std::move(answered));
}
}  // namespace viceroy::dap
