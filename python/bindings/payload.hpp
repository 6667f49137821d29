#pragma once
#include <pybind11/pybind11.h>

#include "wire/body.hpp"

namespace viceroy::bindings {
/// Copies Python's `(pickle, buffers)`. Throws `std::length_error` at once past `limit` bytes.
wire::Body to_body(const pybind11::tuple& payload, std::uint64_t limit);
/// The buffers are writable views that keep the body alive.
pybind11::tuple to_payload(const wire::Body& body);
}  // namespace viceroy::bindings
