#pragma once
#include "session/model.hpp"

namespace viceroy::session {
/// The ranks of `mesh` that `scope` covers. `is_new` says that the mesh was spawned after the
/// breakpoint was set. Throws `std::invalid_argument` if the mesh is meant but lacks the ranks.
RankSet covered_ranks(const Scope& scope, const Mesh& mesh, bool is_new);

/// Throws `std::invalid_argument` if `spec` is wrong whatever the source and the meshes are.
void check_spec(const BreakpointSpec& spec);
}  // namespace viceroy::session
