#include <cstdint>
#include <cstdlib>

#include "transport/packet.hpp"
#include "wire/codec.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  namespace transport = viceroy::transport;
  std::string_view bytes(reinterpret_cast<const char*>(data), size);
  try {
    const transport::Packet packet = transport::take_packet(bytes);
    std::string again;
    transport::encode(packet, again);
    std::string_view rest = again;
    if (transport::take_packet(rest) != packet || !rest.empty()) std::abort();
  } catch (const viceroy::wire::Malformed&) {
    return 0;
  }
  return 0;
}
