#pragma once
#include "dap/threads.hpp"

namespace viceroy::dap {
/// The body of "viceroy/meshes": each mesh's ranks grouped by state, and the breakpoints that other
/// faces of the debugger set. `activity` is the program's answer to the question of that name.
Json overview(const Context& context, Threads& threads, const Json& activity);
}  // namespace viceroy::dap
