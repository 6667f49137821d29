#pragma once
#include <cstddef>
#include <cstdint>

namespace viceroy::ledger {
enum class Format : std::uint8_t { float16, bfloat16, float32, float64 };
enum class Finiteness : std::uint8_t { finite, infinite, nan };

/// Up to this many elements are all read. Of more, only blocks spread evenly are: a loss
/// that is not finite spoils nearly every gradient, and the cost must not grow with the model.
constexpr std::size_t kMostScanned = 65536;

/// The worst among `count` adjacent numbers.
Finiteness scan(const void* data, std::size_t count, Format format);
}  // namespace viceroy::ledger
