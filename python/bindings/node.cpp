#include "actor/node.hpp"

#include <pthread.h>
#include <pybind11/stl.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "actor/throttle.hpp"
#include "fast_method.hpp"
#include "gil.hpp"
#include "logs/renderer.hpp"
#include "os/process.hpp"
#include "os/socket.hpp"
#include "payload.hpp"
#include "submodule.hpp"

namespace py = pybind11;

namespace viceroy::bindings {
namespace {
using namespace std::chrono_literals;
using actor::Inbox;
using actor::Mailbox;
using actor::Waker;
using os::Clock;
using wire::Id;
using wire::Kind;
using wire::Message;
using wire::Route;
using Port = std::tuple<Id, wire::HostId, std::uint32_t, Id>;

/// Shared by Python's node and its queues. Only threads that hold the GIL make and drop shares.
struct Runtime : std::enable_shared_from_this<Runtime> {
  Runtime(int socket, wire::Address address, const std::string& directory, py::function when_full)
      : node(os::Fd(socket), address, directory), when_full(std::move(when_full)) {}

  actor::Node& live() {
    if (node.abandoned())
      throw std::runtime_error("this belongs to the process that forked this one");
    return node;
  }

  actor::Node node;
  actor::Throttle throttle{node};
  logs::Renderer renderer;
  std::uint64_t limit = wire::Body::largest;
  /// Takes a fence and the bytes queued, and waits. Returns whether to send in spite of the fence.
  py::function when_full;
  Runtime* earlier = nullptr;
};

Runtime* latest = nullptr;

void abandon_all() {
  for (Runtime* each = latest; each != nullptr; each = each->earlier) each->node.abandon();
}

void destroy(Runtime* runtime) {
  if (runtime->node.abandoned()) return;  // A forked child has none of its threads.
  Runtime** place = &latest;
  while (*place != runtime) place = &(*place)->earlier;
  *place = runtime->earlier;
  delete runtime;
}

/// Python's hold on a mailbox or an inbox.
template <typename Queue>
struct Handle {
  Handle(Runtime& owner, std::shared_ptr<Queue> held, bool closes = true)
      : share(owner.shared_from_this()), runtime(owner), queue(std::move(held)), closes(closes) {}
  Handle(const Handle&) = delete;
  ~Handle() {
    if constexpr (std::is_same_v<Queue, Inbox>)
      if (closes && !runtime.node.abandoned()) runtime.node.close(*queue);
  }

  std::shared_ptr<Runtime> share;
  Runtime& runtime;
  std::shared_ptr<Queue> queue;
  bool closes;
};

/// Waits without the GIL. The main thread looks for signals, so that Ctrl-C gets through.
bool wait(Runtime& runtime, actor::Queue& queue, std::optional<double> seconds, bool lead) {
  actor::Node& node = runtime.live();
  if (node.wait(queue, {}, false)) return true;
  auto deadline = Clock::time_point::max();
  if (seconds && *seconds < 1e9)
    deadline = Clock::now() +
               std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(*seconds));
  const bool main_thread = _PyOS_IsMainThread() != 0;
  while (Clock::now() < deadline) {
    {
      const WithoutGil released;
      if (node.wait(queue, main_thread ? std::min(deadline, Clock::now() + 100ms) : deadline, lead))
        return true;
    }
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  }
  return false;
}

/// Holds the sender back while its receivers are too far behind.
void make_room(Runtime& runtime, const Message& message) {
  const wire::Header& header = message.header;
  // The thread that tells owners of failures must never wait.
  const bool to_actor = header.kind == Kind::call && (header.target & wire::lane_bit) == 0 &&
                        message.name != "__supervise__";
  if (!to_actor && header.kind != Kind::reply) return;
  for (bool force = false; const auto full = runtime.throttle.admit(message, force);) {
    const py::tuple arguments =
        py::make_tuple(std::make_unique<Handle<Inbox>>(runtime, full->fence, false), full->queued);
    PyObject* result = nullptr;
    try {
      result = PyObject_CallObject(runtime.when_full.ptr(), arguments.ptr());
    } catch (...) {  // Python is ending this thread: see `WithoutGil`.
      while (true) ::pause();
    }
    if (result == nullptr) throw py::error_already_set();
    force = py::reinterpret_steal<py::object>(result).cast<bool>();
  }
}

Message compose(Runtime& runtime, int kind, std::optional<Route> route, Id target,
                std::string_view name, std::string_view extent, const py::tuple& payload,
                Id context) {
  runtime.live();
  Message message{{.kind = static_cast<Kind>(kind), .target = target, .context = context},
                  std::move(route),
                  std::string(name),
                  std::string(extent),
                  to_body(payload, runtime.limit)};
  make_room(runtime, message);
  return message;
}

wire::Address address_of(const Port& port) {
  return {std::get<0>(port), std::get<1>(port), std::get<2>(port)};
}

py::object port_of(const wire::Address& address, Id port) {
  if (port == 0) return py::none();
  return py::make_tuple(address.mesh, address.host, address.rank, port);
}

py::object pop_message(Handle<Mailbox>& mailbox) {
  const auto message = mailbox.runtime.live().pop(*mailbox.queue);
  if (!message) return py::none();
  const wire::Header& header = message->header;
  return py::make_tuple(static_cast<int>(header.kind), static_cast<int>(header.outcome),
                        header.index,
                        py::make_tuple(header.from.mesh, header.from.host, header.from.rank),
                        header.target, port_of(header.reply_to, header.reply_port), header.context,
                        message->name, message->extent, to_payload(message->body));
}

py::list take_replies(Handle<Inbox>& inbox, std::optional<double> seconds, std::size_t most) {
  wait(inbox.runtime, *inbox.queue, seconds, true);
  // An interrupt raised just after the replies were taken would lose them.
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  py::list replies;
  for (std::size_t count = 0; count < most; ++count) {
    const auto reply = inbox.runtime.live().pop(*inbox.queue);
    if (!reply) break;
    replies.append(py::make_tuple(reply->header.index, static_cast<int>(reply->header.outcome),
                                  to_payload(reply->body)));
  }
  return replies;
}

py::object get_message(Handle<Mailbox>& mailbox, bool lead) {
  py::object message = pop_message(mailbox);
  for (; message.is_none(); message = pop_message(mailbox))
    wait(mailbox.runtime, *mailbox.queue, std::nullopt, lead);
  return message;
}

std::size_t expected(Handle<Inbox>& inbox) { return inbox.queue->expected(); }

std::unique_ptr<Handle<Inbox>> request(Runtime& self, int kind, const Route& route, Id target,
                                       std::string_view name, std::string_view extent,
                                       const py::tuple& payload, Id context, bool eager) {
  return std::make_unique<Handle<Inbox>>(
      self,
      self.node.request(compose(self, kind, route, target, name, extent, payload, context), eager));
}

void reply(Runtime& self, const Port& port, int outcome, std::uint32_t index,
           const py::tuple& payload, bool throttled) {
  Message message{.header = {.kind = Kind::reply,
                             .outcome = static_cast<wire::Outcome>(outcome),
                             .index = index,
                             .to = address_of(port),
                             .target = std::get<3>(port)},
                  .body = to_body(payload, self.limit)};
  if (throttled) make_room(self, message);
  self.live().post(std::move(message));
}

bool has_output(Runtime& self) { return self.node.log_book().has_news(); }

template <typename Queue>
py::class_<Handle<Queue>> bind_queue(py::module_& module, const char* name) {
  using Self = Handle<Queue>;
  return py::class_<Self>(module, name)
      .def("arm",
           [](Self& self, std::shared_ptr<Waker> waker, std::uint64_t token) {
             return self.runtime.live().arm(*self.queue, std::move(waker), token);
           })
      .def("disarm", [](Self& self, const Waker& waker, std::uint64_t token) {
        self.runtime.live().disarm(*self.queue, waker, token);
      });
}

void bind_queues(py::module_& module) {
  py::class_<Waker, std::shared_ptr<Waker>>(module, "Waker")
      .def(py::init())
      .def("fileno", &Waker::fd)
      .def("take", &Waker::take);
  auto mailbox = bind_queue<Mailbox>(module, "Mailbox");
  def_fast<pop_message>(mailbox, "poll");
  def_fast<get_message>(mailbox, "get");
  mailbox
      .def_property_readonly(
          "spawned",
          [](Handle<Mailbox>& self) { return self.runtime.live().is_spawned(*self.queue); })
      .def_property_readonly("has_calls", [](Handle<Mailbox>& self) {
        return self.runtime.live().has_calls(*self.queue);
      });
  using Self = Handle<Inbox>;
  auto inbox = bind_queue<Inbox>(module, "Inbox");
  def_fast<take_replies>(inbox, "take");
  def_fast<expected>(inbox, "expected");
  inbox.attr("expected") = py::module_::import("builtins").attr("property")(inbox.attr("expected"));
  inbox
      .def_property_readonly(
          "port",
          [](Self& self) { return port_of(self.runtime.node.address(), self.queue->port()); })
      .def_property_readonly("target", [](Self& self) { return self.queue->target(); })
      .def("unanswered",
           [](Self& self) {
             py::list procs;
             for (const auto& [mesh, host, rank] : self.runtime.live().unanswered(*self.queue))
               procs.append(py::make_tuple(mesh, host, rank));
             return procs;
           })
      .def("show_wait", [](Self& self, const Handle<Mailbox>* actor) {
        self.runtime.live().show_wait(*self.queue, actor == nullptr ? nullptr : actor->queue.get());
      });
}

py::list take_output(Runtime& self, double patience, double bulk_patience,
                     const std::map<Id, std::string>& labels, bool fold) {
  std::vector<logs::Text> texts;
  {
    const WithoutGil released;
    auto [entries, taken] = self.live().log_book().take(patience, bulk_patience);
    for (const auto& [proc, bytes] : taken)
      self.node.post({{.kind = Kind::control, .target = bytes}, Route::to(proc), "output_taken"});
    texts = self.renderer.render(std::move(entries), labels, fold);
  }
  py::list result;
  for (const auto& [context, stream, text, mesh, rank] : texts)
    result.append(py::make_tuple(context, stream, py::bytes(text), mesh, rank));
  return result;
}

py::list read_logs(Runtime& self, Id mesh, const std::vector<shape::Rank>& ranks, bool fold) {
  std::vector<logs::Entry> entries;
  for (const shape::Rank rank : ranks)
    std::ranges::move(self.live().log_book().read(mesh, rank), std::back_inserter(entries));
  if (fold) entries = logs::fold(std::move(entries));
  py::list result;
  for (const auto& entry : entries)
    result.append(py::make_tuple(entry.ranks.ranks(), entry.stream, py::bytes(entry.text)));
  return result;
}

py::list last_output(Runtime& self, Id mesh, shape::Rank rank, std::size_t bytes) {
  py::list result;
  for (const auto& entry : self.live().log_book().read(mesh, rank, bytes))
    result.append(py::make_tuple(entry.stream, py::bytes(entry.text)));
  return result;
}

void bind_node(py::module_& module) {
  py::class_<Runtime, std::shared_ptr<Runtime>> node(module, "Node");
  def_fast<request>(node, "request");
  def_fast<reply>(node, "reply");
  def_fast<has_output>(node, "has_output");
  node.def(py::init([](int socket, std::tuple<Id, wire::HostId, std::uint32_t> address,
                       const std::string& directory, py::function when_full) {
        auto* runtime = new Runtime(socket, std::make_from_tuple<wire::Address>(address), directory,
                                    std::move(when_full));
        runtime->earlier = std::exchange(latest, runtime);
        return std::shared_ptr<Runtime>(runtime, destroy);
      }))
      .def_readwrite("limit", &Runtime::limit)
      .def("post",
           [](Runtime& self, int kind, std::optional<Route> route, Id target, std::string_view name,
              std::string_view extent, const py::tuple& payload, Id context,
              std::optional<Port> port) {
             Message message =
                 compose(self, kind, std::move(route), target, name, extent, payload, context);
             if (port) message.header.reply_to = address_of(*port);
             if (port) message.header.reply_port = std::get<3>(*port);
             self.node.post(std::move(message));
           })
      .def("open_channel",
           [](Runtime& self) {
             return std::make_unique<Handle<Inbox>>(self, self.live().open_channel());
           })
      .def("mailbox",
           [](Runtime& self, Id actor) {
             auto mailbox = actor == 0 ? self.live().events() : self.live().mailbox(actor);
             return mailbox ? std::make_unique<Handle<Mailbox>>(self, std::move(mailbox)) : nullptr;
           })
      .def("publish", [](Runtime& self, Id actor, std::uint32_t rank,
                         std::string_view name) { self.live().publish(actor, rank, name); })
      .def("publish_script",
           [](Runtime& self, Id actor, std::uint32_t rank, std::string_view name, int thread) {
             self.live().publish_script(actor, rank, name, thread);
           })
      .def("end_actor",
           [](Runtime& self, Id actor, std::uint32_t rank, int outcome, const py::tuple& why) {
             self.live().end_actor(actor, rank, static_cast<wire::Outcome>(outcome),
                                   to_body(why, wire::Body::largest));
           })
      .def("restore_status", [](Runtime& self) { self.live().restore_status(); })
      .def("forget_logs", [](Runtime& self, Id mesh) { self.live().log_book().forget(mesh); })
      .def("disconnect", [](Runtime& self) { self.live().disconnect(); })
      .def("output_fd", [](Runtime& self) { return self.node.log_book().fd(); })
      .def("limit_output", [](Runtime& self) { self.live().log_book().limit_rate(); })
      .def("take_output", take_output)
      .def("last_output", last_output)
      .def("read_logs", read_logs);
}

void bind(py::module_& module) {
  ::pthread_atfork(nullptr, nullptr, abandon_all);
  py::class_<Route>(module, "Route")
      .def(py::init<Id, shape::Slice, shape::Rank, shape::Slice>())
      .def_static("to", [](Id mesh, wire::HostId host,
                           std::uint32_t rank) { return Route::to({mesh, host, rank}); })
      .def_property_readonly("mesh", &Route::mesh)
      .def_property_readonly("hosts", &Route::hosts)
      .def_property_readonly("per_host", &Route::per_host)
      .def_property_readonly("ranks", &Route::ranks)
      .def("select",
           [](const Route& self, shape::Slice ranks) {
             return Route(self.mesh(), self.hosts(), self.per_host(), std::move(ranks));
           })
      .def("spans",
           [](const Route& self) {
             py::list spans;
             for (const auto& [host, begin, end] : self.spans())
               spans.append(py::make_tuple(host, begin, end));
             return spans;
           })
      .def("__reduce__", [](const Route& self) {
        return py::make_tuple(py::type::of<Route>(), py::make_tuple(self.mesh(), self.hosts(),
                                                                    self.per_host(), self.ranks()));
      });
  bind_queues(module);
  bind_node(module);
  module.def("connect_to", [](const std::string& path) { return os::connect_to(path).release(); });
  module.def("listen_at", [](const std::string& path) { return os::listen_at(path).release(); });
  module.def("context_marker", [](Id context) { return py::bytes(logs::context_marker(context)); });
  module.def("die_with", [](pid_t parent) { os::die_with(parent, SIGKILL); });
  // The last thing that the interpreter does, after its exit handlers, and with its files closed.
  module.def("fail_at_exit", [] { Py_AtExit([] { std::exit(1); }); });
  module.attr("PROTOCOL") = int{wire::Header::current_version};
  module.def("buffer_c_output_by_line", [] { ::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ); });
  module.def("flush_c_output", [] { std::fflush(stdout); });
}

const bool registered = submodule("node", bind);
}  // namespace
}  // namespace viceroy::bindings
