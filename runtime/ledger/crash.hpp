#pragma once

namespace viceroy::ledger {
/// On a fatal signal, writes this process's native frames to `fd`, innermost first, between lines
/// "Native frames:" and "End of native frames", and passes the signal to the handler before it.
/// A forked child writes nothing. Call it once.
void write_frames_on_crash(int fd);

/// Gives the calling thread a stack for handlers, so that overflowing its own is reported too.
void reserve_signal_stack();
}  // namespace viceroy::ledger
