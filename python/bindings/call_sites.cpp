#include "call_sites.hpp"

namespace py = pybind11;

namespace viceroy::bindings {
namespace {
constexpr std::size_t kMostRemembered = 20'000;

PyFrameObject* as_frame(py::handle frame) { return reinterpret_cast<PyFrameObject*>(frame.ptr()); }

/// A hash of the code and the instruction of each frame, from this one outwards.
std::uint64_t key_of(py::object frame) {
  std::uint64_t key = 1;
  for (; frame; frame = caller_of(frame)) {
    const py::object code = code_of(frame);
    key = mix(key, reinterpret_cast<std::uintptr_t>(code.ptr()));
    key = mix(key, static_cast<std::uint64_t>(PyFrame_GetLasti(as_frame(frame))));
  }
  return key;
}
}  // namespace

CallSites::Place CallSites::here() {
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  if (!frame) return {};
  const std::uint64_t key = key_of(frame);
  auto found = stacks_.find(key);
  if (found == stacks_.end()) {
    const py::tuple described = call_method(sites_, "whole_stack"_id, frame);
    keep_codes(frame);
    const Stack stack{static_cast<std::uint32_t>(integer(described[0])), integer(described[1])};
    found = stacks_.emplace(key, stack).first;
  }
  const Stack stack = found->second;
  auto module = py::reinterpret_borrow<py::object>(""_id);
  if (stack.module_depth >= 0) {
    py::object holder = frame;
    for (long long depth = 0; depth < stack.module_depth; ++depth) holder = caller_of(holder);
    const py::object name =
        py::getattr(variable_of(holder, "self"_id), get(sites_, "module_attribute"_id), py::none());
    if (!name.is_none()) module = name;
  }
  std::uint32_t site = site_of(frame, key, module);
  if (site != 0) {
    thread_ = PyThread_get_thread_ident();
  } else if (thread_ != 0) {
    const py::object frames = call_method(sites_, "frames_of_threads"_id);
    if (const py::handle other = find(frames, py::int_(thread_)))
      site = site_of(other, key_of(py::reinterpret_borrow<py::object>(other)), module);
  }
  return {.site = site, .stack = stack.number};
}

std::uint32_t CallSites::site_of(py::handle frame, std::uint64_t key, py::handle module) {
  key = mix(key, static_cast<std::uint64_t>(py::hash(module)));
  if (const auto found = known_sites_.find(key); found != known_sites_.end()) return found->second;
  const auto site =
      static_cast<std::uint32_t>(integer(call_method(sites_, "of_stack"_id, frame, module)));
  keep_codes(frame);
  return known_sites_[key] = site;
}

void CallSites::keep_codes(py::handle innermost) {
  decltype(codes_) dropped;  // Last, since freeing one may run any code.
  if (stacks_.size() + known_sites_.size() > kMostRemembered) {
    stacks_.clear();
    known_sites_.clear();
    dropped.swap(codes_);
  }
  for (auto frame = py::reinterpret_borrow<py::object>(innermost); frame;
       frame = caller_of(frame)) {
    const py::object code = code_of(frame);
    codes_.emplace(code.ptr(), code);
  }
}
}  // namespace viceroy::bindings
