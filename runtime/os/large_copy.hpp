#pragma once
#include <cstddef>
#include <span>
#include <string_view>

namespace viceroy::os {
/// How many CPUs this thread may run on.
std::size_t usable_cpus();

/// `memcpy`, on a few threads if `from` is large: one thread cannot use all of memory's bandwidth.
void copy_in_parallel(std::string_view from, char* to);

/// For large memory that is about to be written for the first time. Faulting it in by small pages
/// costs several times the write. This is only advice, which the kernel may ignore.
void prefer_huge_pages(std::span<char> memory);
}  // namespace viceroy::os
