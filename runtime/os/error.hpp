#pragma once
#include <cerrno>
#include <string>
#include <string_view>
#include <system_error>

namespace viceroy::os {
/// Returns a system call's result, or throws `std::system_error` with errno if it is negative.
template <typename Result>
Result check(Result result, std::string_view doing) {
  if (result >= 0) return result;
  const int code = errno;
  throw std::system_error(code, std::generic_category(), std::string(doing));
}
}  // namespace viceroy::os
