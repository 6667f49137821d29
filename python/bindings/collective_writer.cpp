// The recorder's part in each collective. Between a model's operators the caches are cold, and the
// same lines of Python would cost 400 µs.
#include <pybind11/stl.h>
// It needs Python.h first.
#include <marshal.h>

#include <cmath>
#include <ctime>
#include <limits>
#include <unordered_map>

#include "submodule.hpp"
#include "tensors.hpp"
#include "trace/interpose.hpp"
#include "trace/log.hpp"
#include "trace/summary.hpp"

namespace py = pybind11;
namespace trace = viceroy::trace;
using namespace viceroy::bindings;

namespace {
constexpr std::int64_t kAll = std::numeric_limits<Py_ssize_t>::max();
constexpr std::int64_t kSample = 1024;  // Elements of an input, once no history is kept.
constexpr std::int64_t kFew = 64;       // Elements of a value that a program might branch on.
constexpr int kDeepest = 12;            // Frames from Viceroy's to the caller of torch.distributed.
constexpr std::size_t kMostCallers = 10'000;
constexpr double kSecondsWorthCharging = 0.002;

/// `Caller` of viceroy/_replay/adapters/data_parallel.py.
enum Caller : std::uint8_t { ours, passing, gathering, reducing, other };

std::string_view view_of(py::handle bytes) {
  return {PyBytes_AS_STRING(bytes.ptr()), static_cast<std::size_t>(PyBytes_GET_SIZE(bytes.ptr()))};
}

double thread_seconds() {
  timespec now{};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) * 1e-9;
}

/// The exception that Python code would see in its place.
py::object as_python_error(const std::exception_ptr& thrown) {
  try {
    return py::cpp_function([&] { std::rethrow_exception(thrown); })();
  } catch (const py::error_already_set& error) {
    return error.value();
  }
}

std::int64_t size_of(const py::list& tensors) {
  std::int64_t size = 0;
  for (const py::handle tensor : tensors) size += integer(get(tensor, "nbytes"_id));
  return size;
}

std::string signature(py::handle collective) {
  py::list tensors = get(collective, "outputs"_id);
  if (tensors.empty()) tensors = get(collective, "inputs"_id);
  std::string text = std::string(text_of(get(collective, "operation"_id))) + '(';
  for (const py::handle tensor : tensors) {
    text.append(text.back() == '(' ? "" : ", ").append(dtype_of(tensor).name);
    text += shape_text(numbers_in(get(tensor, "shape"_id)));
  }
  return text += ')';
}

/// The digest of `most` elements of a float32 tensor on the host: the first, or evenly spaced ones.
/// None for any other tensor, which takes torch's operators.
py::object digest_of_floats(py::handle tensor, std::size_t most, bool first) {
  if (!has_plain_type(tensor) || dtype_of(tensor).format != viceroy::ledger::Format::float32)
    return py::none();
  const auto bytes = bytes_of(tensor);
  if (!bytes) return py::none();
  std::span numbers(reinterpret_cast<const float*>(bytes->data()), bytes->size() / sizeof(float));
  if (first) numbers = numbers.first(std::min(most, numbers.size()));
  const auto [sum, norm, hash] =
      trace::summarize_sample(numbers, numbers.size() <= most ? 1 : numbers.size() / most + 1);
  const py::object shape = first ? py::make_tuple(numbers.size())
                                 : checked(PySequence_Tuple(get(tensor, "shape"_id).ptr()));
  return py::make_tuple("array"_id, "float32"_id, shape, sum, norm, hash);
}

/// It writes the usual records itself, and hands the rest to the `Results` of
/// viceroy/_replay/record/results.py. It hides what it holds from the collector, so each method is
/// given the recorder. All need the GIL, and run on any thread.
class CollectiveWriter {
 public:
  /// See results.py for each.
  CollectiveWriter(trace::Log& log, const py::kwargs& given)
      : log_(log),
        budget_(given["budget"].cast<std::int64_t>()),
        small_(given["small"].cast<std::int64_t>()),
        largest_weights_(given["largest_weights"].cast<std::int64_t>()),
        current_(given["current"]),
        note_(given["note"]),
        partial_(given["partial"]),
        backward_id_(given["backward_id"]),
        caller_of_(given["caller_of"]),
        digest_(given["digest"]),
        ending_(given["ending"]),
        gradients_(given["gradients"]),
        reductions_(given["reductions"]),
        unfinished_(given["unfinished"]) {}

  /// For a collective whose tensors are on the host.
  void issued(py::handle recorder, py::handle collective) {
    guard(recorder, [&] {
      if (!is_on(recorder)) return;
      const auto [number, most] = begin(recorder, collective);
      py::list given;
      for (const py::handle tensor : py::list(get(collective, "inputs"_id))) {
        if (dtype_of(tensor).name == "uint8") continue;  // See `checked_inputs`.
        const py::object digest = digest_of_floats(tensor, static_cast<std::size_t>(most), false);
        given.append(digest.is_none() ? call(digest_, tensor, py::int_(most)) : digest);
      }
      const py::object sequence = get(collective, "sequence"_id);
      if (!follow(collective, sequence, given, integer(call(backward_id_)) != -1))
        call_method(get(recorder, "results"_id), "gave_non_finite"_id, collective, sequence);
      write(recorder, collective, number,
            checked(PyMarshal_WriteObjectToString(given.ptr(), trace::digest_version)), most);
    });
  }

  /// Returns its number, and how many elements of each input its digests are to cover.
  std::pair<std::int64_t, std::int64_t> begin(py::handle recorder, py::handle collective) {
    const py::object keeper = get(recorder, "keeper"_id), progress = get(recorder, "progress"_id);
    const std::int64_t size = size_of(get(collective, "outputs"_id));
    const py::object purpose =
        size > small_ ? purpose_of(recorder, collective, size) : py::bool_(false);
    py::object deferred = get(keeper, "deferred"_id);
    if (deferred.is_none()) {
      moved += is_true(purpose) ? size : 0;
      if (moved > largest_weights_ || size > budget_) {
        call_method(get(recorder, "results"_id), "make_room"_id, py::int_(size));
        deferred = get(keeper, "deferred"_id);
      }
    }
    if (!deferred.is_none() && !PyBool_Check(purpose.ptr()))
      get(deferred, "values"_id)[get(purpose, "key"_id)] = get(purpose, "value"_id);
    const py::int_ number(integer(get(progress, "collectives"_id)) + 1);
    progress.attr("collectives"_id) = number;
    unfinished_.add(number);
    get(collective, "notes"_id)[note_] = call(partial_, take_, recorder, number, purpose);
    return {integer(number), deferred.is_none() ? kAll : kSample};
  }

  /// Takes the digests of the inputs, so that a peer that fails on the result can name this rank.
  /// Returns whether all are finite.
  bool follow(py::handle collective, py::handle sequence, const py::list& digests,
              bool in_backward) const {
    const py::object reduction = get(collective, "reduction"_id);
    bool is_finite = true;
    for (const py::handle each : digests) {
      const auto digest = py::reinterpret_borrow<py::tuple>(each);
      if (text_of(digest[0]) != "array") continue;
      is_finite = is_finite && std::isfinite(PyFloat_AsDouble(digest[3].ptr()));
      std::int64_t elements = 1;
      for (const std::int64_t size : numbers_in(digest[2])) elements *= size;
      if (digests.size() == 1 && elements <= kFew && is_true(reduction))
        call_method(reductions_, "append"_id,
                    py::make_tuple(get(get(collective, "group"_id), "name"_id), sequence, reduction,
                                   digest[3]));
    }
    if (in_backward) gradients_.attr("reduced"_id) = py::bool_(true);
    if (in_backward && !is_finite) gradients_.attr("fed"_id) = py::bool_(true);
    return is_finite;
  }

  void write(py::handle recorder, py::handle collective, std::int64_t number,
             const py::bytes& digests, std::int64_t most) {
    const std::string sequence = std::to_string(integer(get(collective, "sequence"_id)));
    append(recorder, trace::collective_kind,
           {std::to_string(number), signature(collective), view_of(digests), sequence,
            std::to_string(most)});
  }

  std::int64_t moved = 0;  // Bytes of weights and gradients, in this step.

 private:
  static bool is_on(py::handle recorder) {
    return is_true(get(get(recorder, "writer"_id), "on"_id));
  }

  /// As `Recorder.guard`.
  template <typename Work>
  void guard(py::handle recorder, Work work) {
    if (trace::has_opened_files()) call_method(recorder, "keep_opened_files"_id);
    const py::object journal = get(current_, "journal"_id);
    current_.attr("journal"_id) = py::none();
    const double began = thread_seconds();
    try {
      work();
    } catch (const std::exception&) {
      const py::object error = as_python_error(std::current_exception());
      if (PyErr_GivenExceptionMatches(error.ptr(), PyExc_Exception) == 0) {
        current_.attr("journal"_id) = journal;
        PyErr_SetRaisedException(error.inc_ref().ptr());
        throw py::error_already_set();
      }
      call_method(recorder, "stop_for"_id, error);
    }
    current_.attr("journal"_id) = journal;
    uncharged_ += thread_seconds() - began;
    if (uncharged_ > kSecondsWorthCharging)
      call_method(recorder, "charge"_id, py::float_(std::exchange(uncharged_, 0)));
  }

  void append(py::handle recorder, std::uint8_t kind, const std::vector<std::string_view>& fields) {
    if (is_on(recorder)) log_.append(kind, fields);
  }

  /// A `Gather` for one of FSDP's all-gathers, and otherwise whether it reduces gradients.
  py::object purpose_of(py::handle recorder, py::handle collective, std::int64_t size) {
    const py::object name = get(collective, "operation"_id);
    auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    for (int depth = 0; frame && depth < kDeepest; frame = caller_of(frame)) {
      const Caller caller = role_of(frame);
      if (caller == gathering)
        return call_method(get(recorder, "results"_id), "gather"_id, frame,
                           get(collective, "group"_id), py::int_(size));
      if (caller == reducing) return py::bool_(text_of(name).find("reduce") != std::string::npos);
      if (caller == other || (caller == ours && depth > 0)) return py::bool_(false);
      depth += caller == passing ? 1 : 0;
    }
    // With no frame it is DDP's reducer, on one of autograd's threads.
    return py::bool_(!frame && text_of(name) == "all_reduce");
  }

  Caller role_of(py::handle frame) {
    const py::object code = code_of(frame);
    if (const auto found = callers_.find(code.ptr()); found != callers_.end())
      return found->second.first;
    const auto caller = static_cast<Caller>(integer(call(caller_of_, frame)));
    if (callers_.size() < kMostCallers) callers_.try_emplace(code.ptr(), caller, code);
    return caller;
  }

  void take(py::handle recorder, py::handle number, py::handle purpose, py::handle collective,
            py::handle error) {
    guard(recorder, [&] {
      if (!error.is_none() || !write_usual_result(recorder, integer(number), purpose, collective))
        call_method(get(recorder, "results"_id), "take"_id, number, purpose, collective, error);
      PySet_Discard(unfinished_.ptr(), number.ptr());
    });
  }

  bool write_usual_result(py::handle recorder, std::int64_t number, py::handle purpose,
                          py::handle collective) {
    if (is_true(get(collective, "on_device"_id))) return false;
    const std::string label = std::to_string(number);
    std::vector<std::string_view> fields{label, ""};
    std::size_t size = 0;
    for (const py::handle tensor : py::list(get(collective, "outputs"_id))) {
      const auto bytes = bytes_of(tensor);
      if (!bytes) return false;
      size += fields.emplace_back(*bytes).size();
    }
    const py::object deferred = get(get(recorder, "keeper"_id), "deferred"_id);
    if (deferred.is_none() || std::cmp_less_equal(size, small_)) {
      const py::object ending = call(ending_, get(collective, "peer"_id));
      fields[1] = view_of(ending);
      append(recorder, trace::result_kind, fields);
      return true;
    }
    if (PyBool_Check(purpose.ptr()) || fields.size() != 3) return false;

    const auto parts = static_cast<std::size_t>(integer(get(purpose, "parts"_id)));
    const auto own = static_cast<std::size_t>(integer(get(purpose, "own"_id)));
    std::vector<std::uint64_t> samples;
    for (std::size_t part = 0; part < parts; ++part)
      if (part != own)
        samples.push_back(trace::hash_sample(fields[2].substr(size / parts * part, size / parts)));
    const py::object listing = get(purpose, "listing"_id), ending = get(purpose, "ending"_id);
    append(recorder, trace::wanted_kind,
           {std::to_string(integer(get(deferred, "updates"_id))),
            "",
            view_of(listing),
            {reinterpret_cast<const char*>(samples.data()), std::span(samples).size_bytes()}});
    append(recorder, trace::result_kind, {label, view_of(ending)});
    return true;
  }

  trace::Log& log_;
  std::int64_t budget_, small_, largest_weights_;
  py::object current_, note_, partial_, backward_id_, caller_of_, digest_, ending_, gradients_;
  py::object reductions_;
  py::set unfinished_;
  double uncharged_ = 0;  // Seconds.
  // With the code, so that its address is not used again.
  std::unordered_map<PyObject*, std::pair<Caller, py::object>> callers_;
  py::cpp_function take_{
      [this](py::handle recorder, py::handle number, py::handle purpose, py::handle collective,
             py::handle error) { take(recorder, number, purpose, collective, error); }};
};

void bind(py::module_& module) {
  py::class_<CollectiveWriter>(module, "CollectiveWriter")
      .def(py::init<trace::Log&, const py::kwargs&>(), py::keep_alive<1, 2>())
      .def("issued", &CollectiveWriter::issued)
      .def("begin", &CollectiveWriter::begin)
      .def("follow", &CollectiveWriter::follow)
      .def("write", &CollectiveWriter::write)
      .def_readwrite("moved", &CollectiveWriter::moved);
  module.def("signature", signature);
  module.def("digest_of_floats", digest_of_floats);
}

const bool registered = submodule("collective_writer", bind);
}  // namespace
