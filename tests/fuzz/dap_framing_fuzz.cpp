#include <cstdint>
#include <cstdlib>
#include <vector>

#include "dap/framing.hpp"

namespace {
using viceroy::dap::Unframed;

std::vector<Unframed> unframe(std::string_view stream, std::size_t chunk) {
  viceroy::dap::Unframer unframer;
  std::vector<Unframed> found;
  for (std::size_t at = 0; at < stream.size(); at += chunk) {
    unframer.feed(stream.substr(at, chunk));
    while (auto message = unframer.next()) found.push_back(std::move(*message));
  }
  return found;
}
}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  if (size == 0) return 0;
  const std::size_t chunk = 1 + data[0] % 32;
  const std::string_view stream(reinterpret_cast<const char*>(data) + 1, size - 1);
  if (unframe(stream, chunk) != unframe(stream, size)) std::abort();

  const std::string once = viceroy::dap::frame(stream);
  const Unframed message{.body = std::string(stream)};
  if (unframe(once + once, chunk) != std::vector{message, message}) std::abort();
  return 0;
}
