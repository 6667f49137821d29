#include "payload.hpp"

#include <deque>
#include <optional>

#include "bytes.hpp"
#include "gil.hpp"
#include "os/large_copy.hpp"
#include "submodule.hpp"

namespace py = pybind11;

namespace viceroy::bindings {
namespace {
void fill_new_memory(std::uintptr_t address, py::handle source) {
  const Bytes bytes(source);
  const std::span memory(reinterpret_cast<char*>(address), bytes.view().size());
  std::optional<WithoutGil> released;
  if (memory.size() > wire::Body::largest_inline) released.emplace();
  os::prefer_huge_pages(memory);
  os::copy_in_parallel(bytes.view(), memory.data());
}

void bind(py::module_& module) {
  module.def("fill_new_memory", fill_new_memory);
  py::class_<wire::Body>(module, "Block", py::buffer_protocol()).def_buffer([](wire::Body& body) {
    return py::buffer_info(reinterpret_cast<unsigned char*>(body.block().data()),
                           static_cast<py::ssize_t>(body.size()));
  });
}

const bool registered = submodule("payload", bind);
}  // namespace

wire::Body to_body(const py::tuple& payload, std::uint64_t limit) {
  const Bytes pickle(payload[0]);
  if (pickle.view().size() <= std::min(limit, wire::Body::largest_inline) &&
      py::len(payload[1]) == 0)
    return wire::Body(pickle.view());
  std::deque<Bytes> buffers;
  std::vector<std::string_view> parts{pickle.view()};
  std::uint64_t size = pickle.view().size();
  for (const py::handle buffer : payload[1]) {
    parts.push_back(buffers.emplace_back(buffer).view());
    size += parts.back().size();
  }
  if (size > limit)
    throw std::length_error("a message of " + std::to_string(size) +
                            " bytes is over the limit of " + std::to_string(limit) +
                            "; configure(codec_max_frame_length=...) raises it, up to 1 TiB");
  std::optional<WithoutGil> released;
  if (size > wire::Body::largest_inline) released.emplace();
  return wire::Body(parts);
}

py::tuple to_payload(const wire::Body& body) {
  py::list buffers;
  if (body.sizes().size() > 1) {
    const py::memoryview block(py::cast(body));
    const auto parts = body.parts();
    for (const auto& part : std::span(parts).subspan(1)) {
      const py::ssize_t start = part.data() - body.block().data();
      buffers.append(block[py::slice(start, start + std::ssize(part), 1)]);
    }
  }
  return py::make_tuple(py::bytes(body.text()), buffers);
}
}  // namespace viceroy::bindings
