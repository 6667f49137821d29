// The ledger's entry for each collective, and the other hooks of the ledger that run often.
#include <chrono>
#include <string>

#include "call_sites.hpp"
#include "ledger/finite.hpp"
#include "ledger/ring.hpp"
#include "submodule.hpp"
#include "tensors.hpp"

namespace py = pybind11;
namespace ledger = viceroy::ledger;
using namespace viceroy::bindings;
using ledger::Entry;
using ledger::Finiteness;
using ledger::Ring;
using ledger::State;

namespace {
using Clock = std::chrono::steady_clock;

/// What all_to_all_single sends to each peer, or receives from each.
Numbers split(py::handle tensor, py::handle rows, std::size_t peers) {
  Numbers sizes = numbers_in(rows);
  if (sizes.empty())
    sizes.assign(peers, elements_of(tensor) / static_cast<std::int64_t>(peers));
  else {
    const Numbers shape = numbers_in(get(tensor, "shape"_id));
    for (std::int64_t& size : sizes)
      for (std::size_t dim = 1; dim < shape.size(); ++dim) size *= shape[dim];
  }
  return sizes;
}

/// Reading it is a system call, and a delay that matters is far longer than the error.
double seconds_starved_lately() {
  thread_local Clock::time_point next;
  thread_local double seconds = 0;
  if (const Clock::time_point now = Clock::now(); now >= next) {
    seconds = ledger::seconds_starved();
    next = now + std::chrono::milliseconds(2);
  }
  return seconds;
}

/// Its owner is the `Ledger` of viceroy/diagnosis/_ledger.py, which it calls back for whatever
/// is rare. Its methods are those of a `Subscriber`, and need the GIL.
class Writer {
 public:
  Writer(py::object owner, py::object sites, py::dict groups)
      : owner_(std::move(owner)), groups_(std::move(groups)), sites_(std::move(sites)) {}

  void start(Ring* collectives) { ring_ = collectives; }

  void issued(py::handle collective) {
    if (ring_ == nullptr) return;
    const py::object group = get(collective, "group"_id);
    if (!find(groups_, group)) call_method(owner_, "adopt"_id, group);
    if (!find(groups_, group)) return;
    const std::uint32_t subject = count(group);

    const py::object name = get(collective, "operation"_id), peer = get(collective, "peer"_id);
    const py::list inputs = get(collective, "inputs"_id), outputs = get(collective, "outputs"_id);
    const py::object reduction = get(collective, "reduction"_id);
    const std::string_view operation = text_of(name);
    const auto sequence = static_cast<std::uint64_t>(integer(get(collective, "sequence"_id)));
    const bool on_device = is_true(get(collective, "on_device"_id));
    const std::string detail = signature(operation, inputs, outputs, text_of(reduction));
    const auto [site, stack] = sites_.here();
    Entry entry{.sequence = sequence != 0
                                ? sequence
                                : static_cast<std::uint32_t>(integer(get(collective, "tag"_id))),
                .starved = seconds_starved_lately(),
                .collecting = collecting_.count(),
                .subject = subject,
                .site = site,
                .step = steps,
                .peer = peer.is_none() ? -1 : static_cast<std::int32_t>(integer(peer)),
                // NCCL blocks within the operator for a barrier, and to make a communicator.
                .state = sequence != 0 || on_device ? State::waiting : State::issued,
                .on_device = on_device,
                .name = decltype(Entry::name)(operation),
                .detail = decltype(Entry::detail)(detail),
                .stack = stack,
                .thread_name = thread_name()};
    if (operation == "all_to_all_single") {
      const py::tuple rows = get(collective, "splits"_id);
      const std::size_t peers = py::len(get(group, "ranks"_id));
      entry.sent = split(inputs[0], rows[0], peers);
      entry.received = split(outputs[0], rows[1], peers);
    } else if (sequence == 0 || operation == "all_to_all") {
      for (const py::handle tensor : inputs) entry.sent.push_back(elements_of(tensor));
      for (const py::handle tensor : outputs) entry.received.push_back(elements_of(tensor));
    }
    if (ring_ == nullptr) return;
    const Ring::Id id = ring_->add(entry);
    get(collective, "notes"_id)["entry"_id] = py::int_(id * 2 + (sequence != 0 ? 1 : 0));

    if (on_device) {
      call_method(owner_, "issued_on_device"_id, collective, py::make_tuple(site, detail));
    } else if (is_true(reduction)) {
      const Finiteness worst = worst_of(inputs);
      if (worst != Finiteness::finite || has_alarm)
        call_method(owner_, "issued_on_host"_id, collective, py::make_tuple(site, detail),
                    py::int_(static_cast<int>(worst)));
    }
  }

  void set_state(py::handle collective, State state) {
    if (const std::uint64_t note = note_of(collective)) ring_->set_state(note / 2, state);
  }

  void awaited(py::handle collective) {
    if (is_true(get(collective, "on_device"_id)) || !is_true(get(collective, "sequence"_id)))
      set_state(collective, State::waiting);
  }

  void finished(py::handle collective, py::handle error) {
    const std::uint64_t note = note_of(collective);
    const py::object group = get(collective, "group"_id);
    if (note == 0 || !find(groups_, group)) return;
    State state = error.is_none() ? State::finished : State::failed;
    if (state == State::failed && note % 2 == 1 && !is_true(get(collective, "sequence"_id))) {
      state = State::refused;
      count(group);
    }
    failures += state == State::failed ? 1 : 0;
    const py::object seconds = get(collective, "device_seconds"_id);
    ring_->set_state(note / 2, state, seconds.is_none() ? 0 : seconds.cast<float>());
    if (error.is_none() && is_true(get(collective, "on_device"_id)))
      call_method(owner_, "finished_on_device"_id, collective);
  }

  /// The worst value in those that are in host memory.
  Finiteness worst_of(const py::list& tensors) {
    Finiteness worst = Finiteness::finite;
    for (const py::handle tensor : tensors) {
      const std::optional<ledger::Format> format = dtype_of(tensor).format;
      if (const auto bytes = format ? bytes_of(tensor) : std::nullopt)
        worst = std::max(worst, ledger::scan(bytes->data(), elements_of(tensor), *format));
    }
    return worst;
  }

  /// For `gc.callbacks`.
  void on_collection(py::handle phase, py::handle /*details*/) {
    if (text_of(phase) == "start")
      collection_began_ = Clock::now();
    else if (collection_began_ != Clock::time_point())
      collecting_ += Clock::now() - collection_began_;
  }

  /// For `sys.monitoring`. A step of torch's catches dozens, so those must not reach Python.
  void on_caught(py::handle code, py::handle /*offset*/, py::handle error) const {
    if (find(get(owner_, "files_of_others"_id), get(code, "co_filename"_id))) return;
    for (PyObject* usual : {PyExc_StopIteration, PyExc_StopAsyncIteration, PyExc_ImportError})
      if (PyErr_GivenExceptionMatches(error.ptr(), usual) != 0) return;
    try {
      call_method(owner_, "caught"_id, code, error);
    } catch (const py::error_already_set& failure) {
      if (!failure.matches(PyExc_RecursionError)) throw;
    }
  }

  CallSites& sites() { return sites_; }

  const decltype(Entry::thread_name)& thread_name() const {
    thread_local const decltype(Entry::thread_name) name(
        text_of(call_method(owner_, "name_of_this_thread"_id)));
    return name;
  }

  std::uint32_t steps = 0;  // Of any optimizer.
  int failures = 0;
  bool has_alarm = false;

 private:
  /// Its entry, doubled, plus one if it had a sequence number. 0 if it has none.
  std::uint64_t note_of(py::handle collective) const {
    const py::handle note = find(get(collective, "notes"_id), "entry"_id);
    return note && ring_ != nullptr ? integer(note) : 0;
  }

  /// Writes how many collectives it has issued in a known group, and returns the group's number.
  std::uint32_t count(py::handle group) const {
    const py::tuple known = groups_[group];
    known[1].cast<Ring&>().set_sequence(integer(known[2]), integer(get(group, "issued"_id)));
    return static_cast<std::uint32_t>(integer(known[0]));
  }

  /// What must be the same on every rank, such as "float32[4, 8]".
  std::string signature(std::string_view operation, const py::list& inputs, const py::list& outputs,
                        std::string_view reduction) {
    // Pieces may differ in size from rank to rank, but the list of all pieces may not.
    const bool of_outputs = operation == "all_gather" || operation == "scatter" || inputs.empty();
    const py::list& tensors = of_outputs ? outputs : inputs;
    if (tensors.empty()) return "";
    std::string text = dtype_of(tensors[0]).name;
    if (operation.starts_with("all_to_all")) return text;

    const Numbers first = numbers_in(get(tensors[0], "shape"_id));
    bool alike = true;
    for (std::size_t i = 1; alike && i < tensors.size(); ++i)
      alike = numbers_in(get(tensors[i], "shape"_id)) == first;
    if (alike) {
      if (tensors.size() > 1) text = std::to_string(tensors.size()) + " × " + text;
      text += first.empty() ? "[1]" : shape_text(first);
    } else {
      std::int64_t total = 0;
      for (const py::handle tensor : tensors) total += elements_of(tensor);
      text = std::to_string(tensors.size()) + " " + text + " tensors, " + std::to_string(total) +
             " elements in all";
    }
    if (!reduction.empty() && reduction != "sum") text.append(" (").append(reduction) += ')';
    return text;
  }

  py::object owner_;
  py::dict groups_;  // For each: its number, and the ring and the entry of its making.
  CallSites sites_;
  Ring* ring_ = nullptr;
  std::chrono::duration<double> collecting_{};
  Clock::time_point collection_began_;
};

void bind(py::module_& module) {
  py::class_<Writer>(module, "Writer")
      .def(py::init<py::object, py::object, py::dict>())
      .def("start", &Writer::start, py::keep_alive<1, 2>())
      .def("issued", &Writer::issued)
      .def("enqueued",
           [](Writer& self, py::handle collective) { self.set_state(collective, State::issued); })
      .def("awaited", &Writer::awaited)
      .def("finished", &Writer::finished)
      .def("on_collection", &Writer::on_collection)
      .def("on_caught", &Writer::on_caught)
      .def("worst_of",
           [](Writer& self, const py::list& tensors) {
             return static_cast<int>(self.worst_of(tensors));
           })
      .def("here",
           [](Writer& self) {
             const auto [site, stack] = self.sites().here();
             return std::pair(site, stack);
           })
      .def_property_readonly("thread", [](Writer& self) { return self.sites().thread(); })
      .def_readwrite("steps", &Writer::steps)
      .def_readwrite("failures", &Writer::failures)
      .def_readwrite("has_alarm", &Writer::has_alarm);
}

const bool registered = submodule("ledger_writer", bind);
}  // namespace
