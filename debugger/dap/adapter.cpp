#include "dap/adapter.hpp"

#include <nlohmann/json.hpp>
#include <stdexcept>

#include "dap/attachment.hpp"

namespace viceroy::dap {
class Adapter::State {
 public:
  State(session::Session& session, Send send, Options options)
      : session_(session), options_(std::move(options)), channel_(std::move(send)) {}

  void post(std::string message) {
    worker_.post([this, message = std::move(message)] { receive(message); });
  }

  void close() {
    worker_.finish();
    leave();
  }

 private:
  void receive(const std::string& text) {
    Ticket ticket = no_request;
    try {
      const Json message = parse(text);
      ticket = channel_.open(envelope_of(message));
      check_request(message);
      dispatch(ticket, text_field(message, "command"), object_field(message, "arguments"));
    } catch (const std::exception& error) {
      if (ticket == no_request) ticket = channel_.open({});
      if (!channel_.is_open(ticket)) channel_.print("stderr", std::string(error.what()) + "\n");
      channel_.refuse(ticket, error.what());
    }
  }

  void dispatch(Ticket ticket, const std::string& command, const Json& arguments) {
    if (command == "initialize") return initialize(ticket, arguments);
    if (command == "launch" || command == "attach") return attach(ticket, arguments);
    if (command == "disconnect") return disconnect(ticket, arguments);
    if (!attachment_) throw std::invalid_argument("launch or attach first");
    attachment_->handle(ticket, command, arguments);
  }

  void initialize(Ticket ticket, const Json& arguments) {
    editor_ = {.line_shift = flag_field(arguments, "linesStartAt1", true) ? 0 : -1,
               .first_column = flag_field(arguments, "columnsStartAt1", true) ? 1 : 0,
               .shows_progress = flag_field(arguments, "supportsProgressReporting")};
    channel_.respond(ticket, capabilities(arguments));
  }

  void attach(Ticket ticket, const Json& arguments) {
    // JupyterLab attaches again when its page is reloaded, and finds things as they were.
    if (!attachment_)
      attachment_.emplace(Context{session_, channel_, worker_, options_, editor_}, arguments);
    channel_.respond(ticket, nullptr);
    if (!options_.replayed.empty())
      channel_.notify("capabilities", {{"capabilities", {{"supportsStepBack", true}}}});
    channel_.notify("initialized", nullptr);
  }

  void disconnect(Ticket ticket, const Json& arguments) {
    const bool resumes = attachment_ && !flag_field(arguments, "suspendDebuggee");
    const auto held = resumes ? attachment_->held() : std::vector<session::ThreadId>();
    // The breakpoints go first, or the ranks would stop at them again.
    attachment_.reset();
    if (!held.empty()) session_.resume(held);
    channel_.respond(ticket, nullptr);
    leave();
  }

  void leave() {
    attachment_.reset();
    channel_.refuse_all("the debug session has ended");
  }

  session::Session& session_;
  Options options_;
  Channel channel_;
  Editor editor_;
  Worker worker_;
  std::optional<Attachment> attachment_;
};

Adapter::Adapter(session::Session& session, Send send, Options options)
    : state_(std::make_unique<State>(session, std::move(send), std::move(options))) {}

Adapter::~Adapter() { close(); }

void Adapter::handle(std::string message) { state_->post(std::move(message)); }

void Adapter::close() { state_->close(); }
}  // namespace viceroy::dap
