#include "trace/interpose.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <set>
#include <span>
#include <string_view>
#include <utility>

namespace viceroy::trace {
namespace {
using Word = std::uintptr_t;
using Arguments = std::array<Word, 5>;
/// Each function below takes up to five integers or pointers, which all travel in registers.
using Function = Word (*)(Word, Word, Word, Word, Word);

/// How a function's arguments say what it does to its path.
enum class Use { open_flags, open_mode, look, change, rename };

struct Hooked {
  const char* name;
  Use use;
  std::size_t path = 0;  // Its place among the arguments.
  bool at = false;       // Whether a folder's descriptor comes before it.
};

constexpr std::array kHooked{
    Hooked{"open", Use::open_flags},
    Hooked{"open64", Use::open_flags},
    Hooked{"__open_2", Use::open_flags},
    Hooked{"__open64_2", Use::open_flags},
    Hooked{"openat", Use::open_flags, 1, true},
    Hooked{"openat64", Use::open_flags, 1, true},
    Hooked{"fopen", Use::open_mode},
    Hooked{"fopen64", Use::open_mode},
    Hooked{"stat", Use::look},
    Hooked{"stat64", Use::look},
    Hooked{"lstat", Use::look},
    Hooked{"lstat64", Use::look},
    Hooked{"__xstat", Use::look, 1},
    Hooked{"__xstat64", Use::look, 1},
    Hooked{"__lxstat", Use::look, 1},
    Hooked{"__lxstat64", Use::look, 1},
    Hooked{"statx", Use::look, 1, true},
    Hooked{"access", Use::look},
    Hooked{"opendir", Use::look},
    Hooked{"realpath", Use::look},
    Hooked{"mkdir", Use::change},
    Hooked{"unlink", Use::change},
    Hooked{"remove", Use::change},
    Hooked{"chmod", Use::change},
    Hooked{"rename", Use::rename},
};
constexpr std::size_t kMostRemembered = 4096;

std::array<Function, kHooked.size()> originals;
std::atomic<Redirect> redirect;
// Plain values, since libraries open files after a thread's destructors have run.
thread_local std::vector<std::string>* opened;
thread_local bool redirecting;

bool opens(const Hooked& hooked) {
  return hooked.use == Use::open_flags || hooked.use == Use::open_mode;
}

Access access_of(const Hooked& hooked, const Arguments& arguments) {
  const Word next = arguments[hooked.path + 1];
  if (hooked.use == Use::open_flags) {
    if (next & O_TRUNC) return Access::replace;
    return next & (O_WRONLY | O_RDWR | O_CREAT) ? Access::update : Access::read;
  }
  if (hooked.use == Use::open_mode) {
    const std::string_view mode = reinterpret_cast<const char*>(next);
    if (mode.starts_with('w')) return Access::replace;
    return mode.find_first_of("a+") == std::string_view::npos ? Access::read : Access::update;
  }
  return hooked.use == Use::look ? Access::look : Access::update;
}

bool is_followed(const Hooked& hooked, const Arguments& arguments) {
  if (arguments[hooked.path] == 0) return false;
  const std::string_view path = reinterpret_cast<const char*>(arguments[hooked.path]);
  if (!path.starts_with('/'))
    return !path.empty() && (!hooked.at || static_cast<int>(arguments[0]) == AT_FDCWD);
  constexpr std::array kSystem{"/proc/", "/sys/", "/dev/", "/etc/"};
  return path.starts_with("/dev/shm/") ||
         std::ranges::none_of(kSystem, [&](const char* top) { return path.starts_with(top); });
}

Word call(std::size_t index, Arguments arguments) {
  const Hooked& hooked = kHooked[index];
  std::array<std::string, 2> paths;
  const Redirect to = redirect.load();
  if ((to != nullptr || opened != nullptr) && !redirecting && is_followed(hooked, arguments)) {
    const Access access = access_of(hooked, arguments);
    if (to != nullptr) {
      const int error = errno;
      redirecting = true;
      for (std::size_t each = 0; each < (hooked.use == Use::rename ? 2 : 1); ++each) {
        Word& path = arguments[hooked.path + each];
        paths[each] = to(reinterpret_cast<const char*>(path), access);
        path = reinterpret_cast<Word>(paths[each].c_str());
      }
      redirecting = false;
      errno = error;
    } else if (access != Access::replace && opened->size() < kMostRemembered) {
      opened->emplace_back(reinterpret_cast<const char*>(arguments[hooked.path]));
    }
  }
  return std::apply(originals[index], arguments);
}

template <std::size_t... Index>
constexpr std::array<Function, kHooked.size()> make_hooks(std::index_sequence<Index...>) {
  return {[](Word a, Word b, Word c, Word d, Word e) { return call(Index, {a, b, c, d, e}); }...};
}
constexpr auto kHooks = make_hooks(std::make_index_sequence<kHooked.size()>());

/// The hook for a function of this name, or null.
Function hook_for(std::string_view name, bool all) {
  for (std::size_t index = 0; index < kHooked.size(); ++index) {
    if (name != kHooked[index].name || !(all || opens(kHooked[index]))) continue;
    if (originals[index] == nullptr)
      originals[index] = reinterpret_cast<Function>(::dlsym(RTLD_DEFAULT, kHooked[index].name));
    if (originals[index] == nullptr)  // Since glibc 2.33, __xstat is there only for old libraries.
      originals[index] =
          reinterpret_cast<Function>(::dlvsym(RTLD_DEFAULT, kHooked[index].name, "GLIBC_2.2.5"));
    return originals[index] == nullptr ? nullptr : kHooks[index];
  }
  return nullptr;
}

struct Library {
  std::string name;
  Word base = 0;
  std::span<const Elf64_Phdr> segments;

  const Elf64_Phdr* segment(std::uint32_t type) const {
    const auto found = std::ranges::find(segments, type, &Elf64_Phdr::p_type);
    return found == segments.end() ? nullptr : &*found;
  }

  /// An entry of its dynamic section, or 0. The loader has made the addresses absolute.
  Word entry(Elf64_Sxword tag) const {
    const auto* each = reinterpret_cast<const Elf64_Dyn*>(base + segment(PT_DYNAMIC)->p_vaddr);
    for (; each->d_tag != DT_NULL; ++each)
      if (each->d_tag == tag) return each->d_un.d_val;
    return 0;
  }

  void store(Word address, Function hook) const {
    static const auto page_size = static_cast<Word>(::sysconf(_SC_PAGESIZE));
    const Word page = address / page_size;
    const Elf64_Phdr* sealed = segment(PT_GNU_RELRO);  // Whole pages of it are read-only by now.
    const bool is_sealed = sealed != nullptr && page >= (base + sealed->p_vaddr) / page_size &&
                           page < (base + sealed->p_vaddr + sealed->p_memsz) / page_size;
    void* start = reinterpret_cast<void*>(page * page_size);
    if (is_sealed && ::mprotect(start, page_size, PROT_READ | PROT_WRITE) != 0) return;
    std::atomic_ref(*reinterpret_cast<Function*>(address)).store(hook);
    if (is_sealed) ::mprotect(start, page_size, PROT_READ);
  }

  void patch(std::span<const Elf64_Rela> relocations, bool all) const {
    const auto* symbols = reinterpret_cast<const Elf64_Sym*>(entry(DT_SYMTAB));
    const auto* names = reinterpret_cast<const char*>(entry(DT_STRTAB));
    for (const Elf64_Rela& each : relocations) {
      const auto type = ELF64_R_TYPE(each.r_info);
      if (type != R_X86_64_JUMP_SLOT && type != R_X86_64_GLOB_DAT) continue;
      const Elf64_Sym& symbol = symbols[ELF64_R_SYM(each.r_info)];
      if (symbol.st_shndx != SHN_UNDEF || names[symbol.st_name + 1] == 'Z') continue;  // C++.
      if (const Function hook = hook_for(names + symbol.st_name, all))
        store(base + each.r_offset, hook);
    }
  }

  std::span<const Elf64_Rela> table(Elf64_Sxword start, Elf64_Sxword size) const {
    return {reinterpret_cast<const Elf64_Rela*>(entry(start)), entry(size) / sizeof(Elf64_Rela)};
  }

  bool holds(const void* code) const {
    const Word offset = reinterpret_cast<Word>(code) - base;
    return std::ranges::any_of(segments, [&](const Elf64_Phdr& each) {
      return each.p_type == PT_LOAD && offset - each.p_vaddr < each.p_memsz;
    });
  }
};

std::vector<Library> loaded_libraries() {
  std::vector<Library> found;
  ::dl_iterate_phdr(
      [](dl_phdr_info* info, std::size_t, void* into) {
        static_cast<std::vector<Library>*>(into)->push_back(
            {info->dlpi_name, info->dlpi_addr, {info->dlpi_phdr, info->dlpi_phnum}});
        return 0;
      },
      &found);
  return found;
}
}  // namespace

void interpose() {
  static auto* done = new std::set<std::pair<Word, std::string>>;
  const bool all = redirect.load() != nullptr;
  for (const Library& library : loaded_libraries()) {
    const bool is_python =
        library.name.empty() || library.name.find("/libpython") != std::string::npos;
    if (is_python || library.holds(reinterpret_cast<const void*>(&interpose))) continue;
    if (!done->emplace(library.base + Word{all}, library.name).second) continue;
    // This waits for a library that another thread is loading, and keeps it from being unloaded.
    void* handle = ::dlopen(library.name.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (handle == nullptr) continue;
    if (library.segment(PT_DYNAMIC) != nullptr && library.entry(DT_SYMTAB) >= library.base) {
      library.patch(library.table(DT_JMPREL, DT_PLTRELSZ), all);
      // Those without a symbol come first, and torch has a million.
      library.patch(library.table(DT_RELA, DT_RELASZ).subspan(library.entry(DT_RELACOUNT)), all);
    }
    ::dlclose(handle);
  }
}

void watch_this_thread() {
  struct Owner {
    std::vector<std::string> paths;
    ~Owner() { opened = nullptr; }
  };
  thread_local Owner owner;
  opened = &owner.paths;
}

bool has_opened_files() { return opened != nullptr && !opened->empty(); }

std::vector<std::string> take_opened_files() {
  return opened == nullptr ? std::vector<std::string>() : std::exchange(*opened, {});
}

void redirect_paths(Redirect to) { redirect.store(to); }
}  // namespace viceroy::trace
