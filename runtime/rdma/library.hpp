#pragma once
#include <dlfcn.h>

#include <string>

#include "rdma/error.hpp"

namespace viceroy::rdma {
/// A shared library that the machine may lack. It is never unloaded.
class Library {
 public:
  /// Throws `Cause::unsuitable`, with `remedy`, if it cannot be loaded.
  Library(const char* file, const char* remedy) : file_(file), handle_(::dlopen(file, RTLD_NOW)) {
    if (handle_ == nullptr)
      throw Error(Cause::unsuitable, std::string(::dlerror()) + "; " + remedy);
  }

  /// Null if this release lacks it.
  void* find(const char* name) const { return ::dlsym(handle_, name); }
  void* require(const char* name) const {
    if (void* symbol = find(name)) return symbol;
    throw Error(Cause::unsuitable, std::string(file_) + " lacks " + name + "; upgrade it");
  }

 private:
  const char* file_;
  void* handle_;
};
}  // namespace viceroy::rdma

// Members of a struct that has a `library`, typed as the header declares the function. The name is
// expanded first, since headers map functions to their latest versions with macros.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define VICEROY_QUOTED(name) #name
#define VICEROY_REQUIRED(member, function) \
  decltype(&::function) member =           \
      reinterpret_cast<decltype(&::function)>(library.require(VICEROY_QUOTED(function)))
#define VICEROY_OPTIONAL(member, function) \
  decltype(&::function) member =           \
      reinterpret_cast<decltype(&::function)>(library.find(VICEROY_QUOTED(function)))
// NOLINTEND(bugprone-macro-parentheses)
