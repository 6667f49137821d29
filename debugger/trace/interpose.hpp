#pragma once
#include <string>
#include <vector>

/// Sees the paths that native code gives to the C library, by rewriting the import tables of the
/// loaded libraries. That is how the recorder learns of a file that a tokenizer opens, and how a
/// replay hands it the copy in the trace. Paths under /proc, /sys, /dev and /etc are left alone.
namespace viceroy::trace {
enum class Access { look, read, update, replace };

/// Rewrites the tables of the libraries that have been loaded since the last call. The interpreter
/// is left out, since Python's own functions are tapped. Calls must not overlap.
void interpose();

/// From now on, the files that this thread opens to read are remembered.
void watch_this_thread();
bool has_opened_files();
/// Those of this thread, since the last call.
std::vector<std::string> take_opened_files();

/// Gives the path to use in place of `path`, on any thread. It must not throw. Paths that it opens
/// itself are not redirected.
using Redirect = std::string (*)(const char* path, Access access);
/// For the whole process, and for good. Call it before `interpose`, which then also takes the
/// functions that only look at a path or change it.
void redirect_paths(Redirect redirect);
}  // namespace viceroy::trace
