#include "os/large_copy.hpp"

#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <system_error>
#include <thread>
#include <vector>

namespace viceroy::os {
namespace {
constexpr std::size_t huge_page = 2 << 20;
constexpr std::size_t bytes_worth_a_thread = 8 << 20;
constexpr std::size_t most_threads = 4;

/// glibc bypasses the cache for a longer copy, which is slower into pages that were just cleared.
void copy_by_huge_pages(std::string_view from, char* to) {
  for (std::size_t done = 0; done < from.size();) done += from.copy(to + done, huge_page, done);
}
}  // namespace

std::size_t usable_cpus() {
  cpu_set_t cpus;
  return ::sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? CPU_COUNT(&cpus) : CPU_SETSIZE;
}

void copy_in_parallel(std::string_view from, char* to) {
  std::size_t threads = std::min(from.size() / bytes_worth_a_thread, most_threads);
  if (threads > 1) threads = std::min(threads, usable_cpus());
  std::vector<std::jthread> helpers;
  for (; threads > 1; --threads) {
    const std::size_t rest = from.size() - from.size() / threads;
    try {
      helpers.emplace_back(copy_by_huge_pages, from.substr(rest), to + rest);
    } catch (const std::system_error&) {
      break;  // The process may have no more threads, so this one copies the rest.
    }
    from = from.substr(0, rest);
  }
  copy_by_huge_pages(from, to);
}

void prefer_huge_pages(std::span<char> memory) {
  const std::size_t skipped = -reinterpret_cast<std::uintptr_t>(memory.data()) % huge_page;
  if (memory.size() < skipped + huge_page) return;
  const std::size_t length = (memory.size() - skipped) / huge_page * huge_page;
  ::madvise(memory.data() + skipped, length, MADV_HUGEPAGE);
}
}  // namespace viceroy::os
