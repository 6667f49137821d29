#pragma once
#include <cstdint>
#include <span>

namespace viceroy::trace {
/// What a digest holds of an array of numbers.
struct Summary {
  double sum = 0;
  double norm = 0;
  std::uint64_t hash = 0;  // As `hash` gives for their bytes.
};

/// Reads the numbers from memory once: a bucket of gradients is larger than any cache.
Summary summarize(std::span<const float> numbers);
}  // namespace viceroy::trace
