#pragma once
#include <cstddef>
#include <stdexcept>
#include <string>
#include <string_view>

#include "wire/message.hpp"

namespace viceroy::wire {
/// The envelope is all of a message but its body's block, which each transport carries its own way:
///
///     Header | has route u8 [mesh u64, hosts, per host u32, ranks] | name | extent | part sizes
///
/// A slice is its offset, then its sizes and strides as lists of u32. A list or string is a u32
/// count and the items. Part sizes are u64.
inline constexpr std::size_t largest_envelope = 64 << 20;

struct Malformed : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Envelope {
  Message message;  // With an empty body.
  Body::Sizes sizes;
};

/// Appends the envelope of `message`.
void encode(const Message& message, std::string& bytes);
/// Throws `Malformed` unless `bytes` is exactly one envelope of this version.
Envelope decode(std::string_view bytes);
}  // namespace viceroy::wire
