#pragma once
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stacks/image.hpp"
#include "stacks/memory.hpp"
#include "stacks/stack.hpp"

namespace viceroy::stacks {
struct PythonThread {
  Address state = 0;  // Its PyThreadState.
  pid_t tid = 0;
  unsigned long ident = 0;  // What threading.get_ident() gives it.
};

struct Gil {
  Address holder = 0;  // A PyThreadState, or 0 if the GIL is free.
  unsigned long switches = 0;
  bool operator==(const Gil&) const = default;
};

/// How far one Python frame has got.
struct Position {
  Address frame = 0;
  Address code = 0;
  Address instruction = 0;
  Address c_stack = 0;  // Within the native frame of the interpreter that runs it.
  bool operator==(const Position&) const = default;
};

/// The structures of CPython in another process. This is all that depends on its version.
///
/// Objects are given by address. Whatever is not as expected throws `Unreadable`; every loop and
/// length is bounded, since the process may free or reuse anything at any time.
class CPython {
 public:
  /// Throws `std::runtime_error` if the process runs another version than this was built for.
  CPython(Memory& memory, const Image& image);

  /// The main interpreter's state, and where in it are the fields that are read.
  struct Interpreter {
    Address state = 0;
    std::size_t threads = 0;
    std::size_t gil = 0;
    std::size_t modules = 0;
  };

  /// Oldest first.
  std::vector<PythonThread> threads();
  Gil gil();
  /// A thread's frames, outermost first.
  std::vector<Position> walk(const PythonThread& thread);
  /// A suspended coroutine and those that it awaits, outermost first. Otherwise empty.
  std::vector<Position> walk_awaits(Address coroutine);
  Frame describe(const Position& position);
  /// Whether the instruction only jumps, and so cannot be in the middle of a native call.
  bool jumps(const Position& position);
  /// A frame's bound variables. For a script's top level, its globals other than definitions.
  std::vector<std::pair<std::string, Address>> variables(const Position& position);

  struct Task {
    Address loop = 0;
    Address coroutine = 0;
    Address name = 0;  // A str, or the number in "Task-7".
  };
  /// Every asyncio task that has not been collected.
  std::vector<Task> tasks();

  // Each of these gives 0 if there is no such thing, also when asked of 0.
  Address global(std::string_view module, std::string_view name);
  Address attribute(Address object, std::string_view name);

  std::string type_name(Address object);
  /// A str as UTF-8, cut after `limit` characters.
  std::string text(Address object, std::size_t limit = 4096);
  /// An int or a bool, unless it needs more than 63 bits.
  std::optional<long> integer(Address object);
  double real(Address object);
  /// Of a str, bytes, tuple, list, dict, set or frozenset.
  long length(Address object);
  /// The first elements of a tuple or a list.
  std::vector<Address> elements(Address object, std::size_t limit);
  /// The first keys and values of a dict.
  std::vector<std::pair<Address, Address>> items(Address object, std::size_t limit);

 private:
  Address pointer(Address at) { return memory_.get<Address>(at); }
  Address type_of(Address object);
  std::string name_of_type(Address type);
  unsigned long flags_of(Address object);
  void expect(Address object, unsigned long type_flag);
  std::string bytes(Address object);
  /// Looks `name` up in a dict's keys. `values` is where a split dict keeps its values.
  Address find(Address keys, Address values, std::string_view name);
  Address find(Address dict, std::string_view name);

  Memory& memory_;
  Image image_;
  Interpreter interpreter_;
};
}  // namespace viceroy::stacks
