#include <fcntl.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <array>
#include <forward_list>
#include <map>
#include <mutex>

#include "bytes.hpp"
#include "fast_method.hpp"
#include "gil.hpp"
#include "os/error.hpp"
#include "os/token_bucket.hpp"
#include "submodule.hpp"
#include "trace/confine.hpp"
#include "trace/file.hpp"
#include "trace/interpose.hpp"
#include "trace/log.hpp"
#include "trace/summary.hpp"

namespace py = pybind11;
namespace fs = std::filesystem;
using namespace viceroy;

namespace {
using bindings::Bytes;
using bindings::get;
using bindings::integer;
using bindings::text_of;
using bindings::operator""_id;
using Append = void (trace::Log::*)(std::uint8_t, trace::Fields);

/// A record of `views` and then `buffers`. The GIL is held throughout, which is what lets several
/// threads share a log.
void append_after(trace::Log& log, Append append, std::uint8_t kind,
                  std::vector<std::string_view> views, const py::tuple& buffers) {
  std::forward_list<Bytes> held;
  for (const py::handle buffer : buffers) views.push_back(held.emplace_front(buffer).view());
  (log.*append)(kind, views);
}

template <Append How>
void append(trace::Log& log, std::uint8_t kind, const py::args& fields) {
  append_after(log, How, kind, {}, fields);
}

/// The fields of a message's record that come before its arguments.
class Heading {
 public:
  Heading(py::handle message, std::uint64_t index)
      : fixed_{index, static_cast<std::uint32_t>(integer(get(message, "index"_id))),
               static_cast<std::uint8_t>(integer(get(message, "kind"_id))),
               !get(message, "port"_id).is_none()},
        method_(get(message, "method"_id)),
        extent_(get(message, "extent"_id)) {}

  std::array<std::string_view, 3> fields() const {
    return {std::string_view(reinterpret_cast<const char*>(&fixed_), sizeof fixed_),
            text_of(method_), text_of(extent_)};
  }

 private:
  struct [[gnu::packed]] {
    std::uint64_t index;
    std::uint32_t position;
    std::uint8_t kind;
    bool wants_reply;
  } fixed_;
  py::object method_, extent_;
};

/// Writes an actor's messages and returns. It does the usual ones by itself, and hands the rest to
/// the recorder: an actor wakes with cold caches, so the same few lines of Python would cost 20 µs.
class MessageWriter {
 public:
  MessageWriter(trace::Log& log, py::function begin, py::function end)
      : log_(log), begin_(std::move(begin)), end_(std::move(end)) {}

  void started(py::handle message) {
    const py::tuple payload = get(message, "payload"_id);
    const Bytes pickle(payload[0]);
    const bool usual = latest == this && messages < until_message &&
                       log_.position().offset < until_offset && py::len(payload[1]) == 0 &&
                       pickle.view().size() < large;
    const auto write_usual = [&] {
      const Heading heading(message, messages);
      const auto [fixed, method, extent] = heading.fields();
      log_.append(trace::message_kind, std::array{fixed, method, extent, pickle.view()});
    };
    if (!usual || !attempt(write_usual)) begin_(message);
    latest = this;
    ++messages;
    ++in_flight;
  }

  void finished(py::handle value) {
    constexpr std::array<std::string_view, 1> digest_of_none{"N"};
    --in_flight;
    if (!value.is_none() || trace::has_opened_files() ||
        !attempt([&] { log_.append(trace::return_kind, digest_of_none); }))
      end_(value);
  }

  /// The record of the message that is about to be counted.
  void write(py::handle message, const py::tuple& arguments) {
    const Heading heading(message, messages);
    const auto fields = heading.fields();
    append_after(log_, &trace::Log::append, trace::message_kind, {fields.begin(), fields.end()},
                 arguments);
  }

  /// Whether the process's last message was also this actor's.
  bool ran_last() const { return latest == this && messages > 0; }

  static constexpr std::size_t large = 1 << 16;
  std::uint64_t messages = 0;
  int in_flight = 0;
  bool on = true;
  // The recorder sees the first message at or past either of these.
  std::uint64_t until_message = 0;
  std::uint64_t until_offset = 0;

 private:
  static inline const MessageWriter* latest = nullptr;

  /// False if the log is full, which the recorder will find for itself and deal with.
  template <typename Write>
  bool attempt(Write write) const {
    try {
      if (on) write();
      return true;
    } catch (const std::runtime_error&) {
      return false;
    }
  }

  trace::Log& log_;
  py::function begin_;
  py::function end_;
};

void message_started(MessageWriter& writer, py::handle message) { writer.started(message); }

void message_finished(MessageWriter& writer, py::handle /*message*/, py::handle /*reply*/,
                      py::handle value) {
  writer.finished(value);
}

/// A reader with the file that it reads.
class OpenTrace {
 public:
  OpenTrace(const fs::path& path, std::uint64_t largest_record)
      : mapping_(map(path)), reader_({mapping_.data(), mapping_.size()}, largest_record) {}

  py::tuple next() {
    const std::optional<trace::Record> record = reader_.next();
    if (!record) throw py::stop_iteration();
    py::list fields;
    for (const std::string_view field : trace::split_fields(record->body))
      fields.append(py::bytes(field));
    return py::make_tuple(record->kind, fields);
  }

 private:
  static os::Mapping map(const fs::path& path) {
    const os::Fd file = os::Fd::open(path, O_RDONLY | O_NONBLOCK);
    if (!fs::is_regular_file(path)) throw trace::Unusable("it is not a regular file");
    const std::size_t size = fs::file_size(path);
    return size == 0 ? os::Mapping() : os::Mapping(file, size, os::Mapping::Access::read);
  }

  os::Mapping mapping_;
  trace::Reader reader_;
};

/// A writer with the descriptor that it writes to, which stays the caller's.
class NewTrace {
 public:
  NewTrace(int descriptor, const std::string& release)
      : file_(os::check(::fcntl(descriptor, F_DUPFD_CLOEXEC, 0), "cannot write the trace")),
        writer_([this](std::string_view bytes) { file_.write_all(bytes); }, release) {}

  void add(std::uint8_t kind, const py::args& fields) {
    std::forward_list<Bytes> held;
    std::vector<std::string_view> views;
    for (const py::handle field : fields) views.push_back(held.emplace_front(field).view());
    const bindings::WithoutGil unlocked;
    writer_.add(kind, views);
  }
  void prefer_speed() { writer_.prefer_speed(); }
  void finish() { writer_.finish(); }
  void close() { file_ = {}; }

 private:
  os::Fd file_;
  trace::Writer writer_;
};

PyObject* path_chooser = nullptr;

/// Asks Python, except on a thread that Python does not know, for which the holder of the GIL may
/// be waiting. Such a thread gets the answer that was last given for the path.
std::string choose_path(const char* path, trace::Access access) {
  static auto* answers = new std::map<std::string, std::string>;
  static std::mutex mutex;
  if (Py_IsInitialized() != 0 && PyGILState_GetThisThreadState() != nullptr) {
    const py::gil_scoped_acquire locked;
    const py::error_scope pending;
    try {
      auto chosen =
          py::handle(path_chooser)(py::bytes(path), static_cast<int>(access)).cast<std::string>();
      const std::scoped_lock lock(mutex);
      return (*answers)[path] = std::move(chosen);
    } catch (const std::exception&) {
      return path;
    }
  }
  const std::scoped_lock lock(mutex);
  const auto found = answers->find(path);
  return found == answers->end() ? path : found->second;
}

void bind_paths(py::module_& module) {
  module.def("interpose", trace::interpose);
  module.def("watch_this_thread", trace::watch_this_thread);
  module.def("has_opened_files", trace::has_opened_files);
  module.def("take_opened_files", [] {
    py::list paths;
    for (const std::string& path : trace::take_opened_files()) paths.append(py::bytes(path));
    return paths;
  });
  module.def("redirect_paths", [](py::function choose) {
    path_chooser = choose.release().ptr();
    trace::redirect_paths(choose_path);
  });
}

void bind_constants(py::module_& module) {
  module.attr("MANIFEST") = trace::manifest_kind;
  module.attr("GAP") = trace::gap_kind;
  module.attr("FAILURE") = trace::failure_kind;
  module.attr("MESSAGE") = trace::message_kind;
  module.attr("RETURN") = trace::return_kind;
  module.attr("COLLECTIVE") = trace::collective_kind;
  module.attr("RESULT") = trace::result_kind;
  module.attr("WANTED") = trace::wanted_kind;
  module.attr("DIGEST_VERSION") = trace::digest_version;
  module.attr("LOOK") = static_cast<int>(trace::Access::look);
  module.attr("READ") = static_cast<int>(trace::Access::read);
  module.attr("UPDATE") = static_cast<int>(trace::Access::update);
  module.attr("REPLACE") = static_cast<int>(trace::Access::replace);
}

void bind(py::module_& module) {
  bind_constants(module);
  bind_paths(module);
  py::class_<os::TokenBucket>(module, "TokenBucket")
      .def(py::init<double, double>())
      .def("spend", [](os::TokenBucket& self,
                       double amount) { return self.spend(amount, os::Clock::now()).count() == 0; })
      .def("fill", &os::TokenBucket::fill);
  py::class_<NewTrace>(module, "Writer")
      .def(py::init<int, const std::string&>())
      .def("add", &NewTrace::add)
      .def("prefer_speed", &NewTrace::prefer_speed)
      .def("finish", &NewTrace::finish)
      .def("close", &NewTrace::close);
  module.def("hash_sample", [](std::uintptr_t address, std::size_t size) {
    return trace::hash_sample({reinterpret_cast<const char*>(address), size});
  });
  py::register_local_exception<trace::Unusable>(module, "Unusable");
  py::register_local_exception<trace::OverLimit>(module, "OverLimit");
  py::class_<trace::Log>(module, "Log")
      .def(py::init([](const fs::path& directory, std::optional<std::uint64_t> budget,
                       std::optional<std::uint64_t> host_quota, const fs::path& host_directory) {
        return trace::Log(directory, {budget.value_or(trace::Limits::none),
                                      host_quota.value_or(trace::Limits::none), host_directory});
      }))
      .def("append", append<&trace::Log::append>)
      .def("append_to_preamble", append<&trace::Log::append_to_preamble>)
      .def("begin_part", &trace::Log::begin_part)
      .def("drop_part", &trace::Log::drop_part)
      .def("retire_part", &trace::Log::retire_part)
      .def("close", &trace::Log::close)
      .def("part", [](const trace::Log& self) { return self.position().part; })
      .def("offset", [](const trace::Log& self) { return self.position().offset; })
      .def("reserved", &trace::Log::reserved);
  py::class_<MessageWriter> writer(module, "MessageWriter");
  bindings::def_fast<message_started>(writer, "started");
  bindings::def_fast<message_finished>(writer, "finished");
  writer.def(py::init<trace::Log&, py::function, py::function>(), py::keep_alive<1, 2>())
      .def("write", &MessageWriter::write)
      .def("ran_last", &MessageWriter::ran_last)
      .def_readonly_static("large", &MessageWriter::large)
      .def_readwrite("messages", &MessageWriter::messages)
      .def_readwrite("in_flight", &MessageWriter::in_flight)
      .def_readwrite("on", &MessageWriter::on)
      .def_readwrite("until_message", &MessageWriter::until_message)
      .def_readwrite("until_offset", &MessageWriter::until_offset);
  py::class_<OpenTrace>(module, "Reader")
      .def(py::init<const fs::path&, std::uint64_t>())
      .def("__iter__", [](const py::object& self) { return self; })
      .def("__next__", &OpenTrace::next);
  module.def(
      "hash",
      [](py::handle data, std::uint64_t seed) { return trace::hash(Bytes(data).view(), seed); },
      py::arg("data"), py::arg("seed") = 0);
  module.def("memory_at", [](std::uintptr_t address, py::ssize_t size) {
    return py::memoryview::from_memory(reinterpret_cast<void*>(address), size);
  });
  module.def("confine_thread",
             [](const std::vector<fs::path>& writable) { return trace::confine_thread(writable); });
}

const bool registered = bindings::submodule("trace", bind);
}  // namespace
