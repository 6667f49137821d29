#include <cstdint>
#include <cstdlib>

#include "wire/codec.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  namespace wire = viceroy::wire;
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  try {
    const auto [message, sizes] = wire::decode(bytes);
    if (message.route) {
      const auto last = message.route->at(message.route->ranks().count() - 1);
      if (message.route->span_of(last.host).end != message.route->ranks().count()) std::abort();
    }
    // There is one encoding of a message, so all but the sizes must come out as they went in.
    std::string again;
    wire::encode(message, again);
    if (!bytes.starts_with(std::string_view(again).substr(0, again.size() - 4))) std::abort();
  } catch (const wire::Malformed&) {
    return 0;
  }
  return 0;
}
