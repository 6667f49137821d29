#include "ledger/finite.hpp"

#include <algorithm>
#include <limits>

namespace viceroy::ledger {
namespace {
constexpr std::size_t kBlock = 256;
constexpr std::size_t kBlocks = 64;

/// With the sign removed, the bits of a number order as finite < infinity < NaN.
template <typename Bits>
Finiteness scan_bits(const void* data, std::size_t count, Bits infinity) {
  const auto* numbers = static_cast<const Bits*>(data);
  constexpr Bits magnitude = std::numeric_limits<Bits>::max();
  Bits reached = 0;
  Bits passed = 0;
  const auto read = [&](std::size_t begin, std::size_t length) {
    for (std::size_t i = 0; i < length; ++i) {
      const Bits bits = numbers[begin + i] & magnitude;
      reached |= bits >= infinity;
      passed |= bits > infinity;
    }
  };
  if (count <= kMostScanned) {
    read(0, count);
  } else {
    for (std::size_t block = 0; block < kBlocks; ++block)
      read((count - kBlock) * block / (kBlocks - 1), kBlock);
  }
  if (passed != 0) return Finiteness::nan;
  return reached != 0 ? Finiteness::infinite : Finiteness::finite;
}
}  // namespace

Finiteness scan(const void* data, std::size_t count, Format format) {
  switch (format) {
    case Format::float16:
      return scan_bits<std::int16_t>(data, count, 0x7c00);
    case Format::bfloat16:
      return scan_bits<std::int16_t>(data, count, 0x7f80);
    case Format::float32:
      return scan_bits<std::int32_t>(data, count, 0x7f80'0000);
    case Format::float64:
      return scan_bits<std::int64_t>(data, count, 0x7ff0'0000'0000'0000);
  }
  return Finiteness::finite;
}
}  // namespace viceroy::ledger
