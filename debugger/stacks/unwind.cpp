#include "stacks/unwind.hpp"

#include <cxxabi.h>
#include <elfutils/libdwfl.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <format>
#include <map>
#include <mutex>

namespace viceroy::stacks {
namespace {
constexpr std::size_t most_frames = 50'000;

/// "ns::f<T>(int) const [clone .cold]" becomes "ns::f<...>": some of torch's names fill a screen.
std::string shortened(std::string_view name) {
  constexpr std::string_view anonymous = "(anonymous namespace)::";
  std::string result;
  int depth = 0;
  for (std::size_t at = 0; at < name.size(); ++at) {
    if (name.substr(at).starts_with(anonymous)) {
      at += anonymous.size() - 1;
    } else if (depth == 0 && result.ends_with("operator") && std::strchr("(<>-", name[at])) {
      const std::size_t end =
          name[at] == '(' ? at + 2 : std::min(name.find_first_not_of("<>=-", at), name.size());
      result += name.substr(at, end - at);
      at = end - 1;
    } else if (std::strchr("<([", name[at])) {
      if (depth++ == 0 && name[at] == '<') result += "<...>";
    } else if (std::strchr(">)]", name[at])) {
      depth = std::max(0, depth - 1);
    } else if (depth == 0) {
      result += name[at];
    }
  }
  while (result.ends_with(' ')) result.pop_back();
  if (result.ends_with(" const")) result.resize(result.size() - 6);
  return result;
}

std::string readable(std::string symbol) {
  symbol.resize(std::min(symbol.find_first_of(".@"), symbol.size()));  // ".cold", "@@GLIBC_2.2"
  if (!symbol.starts_with("_Z")) return symbol;
  const std::unique_ptr<char, decltype(&free)> name(
      abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), free);
  return name ? shortened(name.get()) : symbol;
}

// Debugging information is looked for on this machine only: debuginfod could wait on a network.
const Dwfl_Callbacks find_files{.find_elf = dwfl_linux_proc_find_elf,
                                .find_debuginfo = dwfl_build_id_find_debuginfo};
}  // namespace

NativeSnapshot NativeSnapshot::take(Memory& memory, Registers registers, Address outermost) {
  constexpr std::size_t beyond = 256 << 10, most = 64 << 20;
  const Address top = registers.values[registers.stack_pointer];
  std::string stack(beyond + std::min(most, outermost > top ? outermost - top : 0), '\0');
  stack.resize(memory.fetch(top, stack.data(), stack.size()));
  return {std::move(registers), std::move(stack)};
}

/// To libdw this is one process with one thread, whose libraries and snapshot keep changing.
struct Unwinder::Session {
  std::mutex mutex;
  os::Fd program = os::Fd::open("/proc/self/exe", O_RDONLY);  // Tells libdw the processor.
  std::unique_ptr<Elf, decltype(&elf_end)> elf{nullptr, elf_end};
  std::unique_ptr<Dwfl, decltype(&dwfl_end)> dwfl{dwfl_begin(&find_files), dwfl_end};
  std::map<std::pair<std::string, Address>, Frame> names;  // By library and offset.

  const NativeSnapshot* snapshot = nullptr;
  Dwfl_Module* interpreter = nullptr;
  std::vector<NativeFrame> frames;

  static Session& from(void* self) { return *static_cast<Session*>(self); }

  static pid_t next_thread(Dwfl*, void* self, void** thread) {
    return std::exchange(*thread, self) ? 0 : 1;
  }

  static bool read_word(Dwfl*, Dwarf_Addr address, Dwarf_Word* word, void* self) {
    const auto& [registers, stack] = *from(self).snapshot;
    const Address offset = address - registers.values[registers.stack_pointer];
    if (offset > stack.size() || stack.size() - offset < sizeof *word) return false;
    std::memcpy(word, stack.data() + offset, sizeof *word);
    return true;
  }

  static bool set_registers(Dwfl_Thread* thread, void* self) {
    const Registers& registers = from(self).snapshot->registers;
    dwfl_thread_state_register_pc(thread, registers.pc);
    return dwfl_thread_state_registers(thread, 0, registers.values.size(), registers.values.data());
  }

  static int add_frame(Dwfl_Frame* state, void* self) {
    Session& session = from(self);
    Dwarf_Addr pc = 0;
    bool executing = false;
    if (!dwfl_frame_pc(state, &pc, &executing)) return DWARF_CB_ABORT;
    if (!executing) --pc;  // A return address may be past the end of the caller.
    Dwfl_Module* module = dwfl_addrmodule(session.dwfl.get(), pc);
    Dwarf_Word stack_pointer = 0;
    dwfl_frame_reg(state, session.snapshot->registers.stack_pointer, &stack_pointer);
    session.frames.push_back(
        {session.name(module, pc), stack_pointer, module && module == session.interpreter});
    return session.frames.size() < most_frames ? DWARF_CB_OK : DWARF_CB_ABORT;
  }

  Frame name(Dwfl_Module* module, Address pc) {
    if (!module) return {.function = "?", .file = "generated code", .native = true};
    Dwarf_Addr base = 0;
    std::string library =
        dwfl_module_info(module, nullptr, &base, nullptr, nullptr, nullptr, nullptr, nullptr);
    if (library.starts_with("[vdso")) library = "[vdso]";  // Without the pid that libdw adds.
    const auto [entry, fresh] = names.try_emplace({library, pc - base});
    Frame& frame = entry->second;
    if (!fresh) return frame;

    const char* symbol = dwfl_module_addrname(module, pc);
    frame = {.function = symbol ? readable(symbol) : std::format("{:#x}", pc - base),
             .file = library,
             .native = true};
    if (Dwfl_Line* line = module == interpreter ? nullptr : dwfl_module_getsrc(module, pc))
      if (const char* file = dwfl_lineinfo(line, nullptr, &frame.line, nullptr, nullptr, nullptr))
        frame.file = file;
    return frame;
  }
};

Unwinder::Unwinder() : session_(std::make_unique<Session>()) {
  static const Dwfl_Thread_Callbacks callbacks{.next_thread = Session::next_thread,
                                               .memory_read = Session::read_word,
                                               .set_initial_registers = Session::set_registers};
  session_->elf.reset(elf_begin(session_->program.get(), ELF_C_READ_MMAP, nullptr));
  if (!dwfl_attach_state(session_->dwfl.get(), session_->elf.get(), 1, &callbacks, session_.get()))
    throw std::runtime_error(std::string("libdw cannot unwind here: ") + dwfl_errmsg(-1));
}

Unwinder::~Unwinder() = default;

std::vector<std::vector<NativeFrame>> Unwinder::unwind(pid_t pid,
                                                       std::span<const NativeSnapshot> threads,
                                                       Address in_interpreter) {
  const std::lock_guard lock(session_->mutex);
  Dwfl* dwfl = session_->dwfl.get();
  dwfl_report_begin(dwfl);  // Keeps each library that is reported again at the same address.
  dwfl_linux_proc_report(dwfl, pid);
  dwfl_report_end(dwfl, nullptr, nullptr);
  session_->interpreter = in_interpreter ? dwfl_addrmodule(dwfl, in_interpreter) : nullptr;

  std::vector<std::vector<NativeFrame>> found;
  for (const NativeSnapshot& snapshot : threads) {
    session_->snapshot = &snapshot;
    dwfl_getthread_frames(dwfl, 1, Session::add_frame, session_.get());
    std::ranges::reverse(session_->frames);
    found.push_back(std::exchange(session_->frames, {}));
  }
  return found;
}
}  // namespace viceroy::stacks
