#include "stacks/image.hpp"

#include <fcntl.h>
#include <gelf.h>
#include <unistd.h>

#include <filesystem>
#include <memory>
#include <mutex>
#include <sstream>
#include <string_view>

#include "stacks/procfs.hpp"

namespace viceroy::stacks {
namespace {
/// The symbols of the ELF file at `path`, given where its first byte is mapped.
std::optional<Image> read_symbols(const std::string& path, Address base) {
  const os::Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  [[maybe_unused]] static const unsigned initialised = elf_version(EV_CURRENT);
  const std::unique_ptr<Elf, decltype(&elf_end)> elf(
      elf_begin(file.get(), ELF_C_READ_MMAP, nullptr), elf_end);
  GElf_Ehdr header;
  if (!elf || !gelf_getehdr(elf.get(), &header)) return std::nullopt;
  const Address bias = header.e_type == ET_DYN ? base : 0;

  Image image;
  for (Elf_Scn* section = nullptr; (section = elf_nextscn(elf.get(), section));) {
    GElf_Shdr table;
    if (!gelf_getshdr(section, &table) || table.sh_type != SHT_DYNSYM) continue;
    Elf_Data* data = elf_getdata(section, nullptr);
    GElf_Sym symbol;
    for (int index = 0; gelf_getsym(data, index, &symbol); ++index) {
      const char* text = elf_strptr(elf.get(), table.sh_link, symbol.st_name);
      if (!text || symbol.st_shndx == SHN_UNDEF) continue;
      const std::string_view name = text;
      if (name == "_PyRuntime") image.runtime = bias + symbol.st_value;
      if (name == "Py_Version") image.version = bias + symbol.st_value;
      if (name == "PyCode_Type") image.code_type = bias + symbol.st_value;
      if (name == "_Py_NoneStruct") image.none = bias + symbol.st_value;
      if (name == "PyType_Type") image.type_type = bias + symbol.st_value;
    }
  }
  if (!image.runtime || !image.version || !image.code_type) return std::nullopt;
  return image;
}

std::optional<Image> search_maps(pid_t pid) {
  const std::string proc = "/proc/" + std::to_string(pid);
  std::error_code error;
  const std::string program = std::filesystem::read_symlink(proc + "/exe", error);
  if (error == std::errc::permission_denied) throw Forbidden();

  std::istringstream maps(read_maps(pid));
  for (std::string line; std::getline(maps, line);) {
    const std::size_t slash = line.find('/');
    if (slash == std::string::npos) continue;
    const std::string path = line.substr(slash);
    if (path != program && path.find("/libpython3") == std::string::npos) continue;
    std::string range, permissions;
    Address offset = 0;
    std::istringstream(line) >> range >> permissions >> std::hex >> offset;
    if (offset != 0) continue;
    // /proc/PID/exe opens even after an upgrade has deleted the program.
    const std::string file = path == program ? proc + "/exe" : path;
    if (auto image = read_symbols(file, std::stoul(range, nullptr, 16))) return image;
  }
  return std::nullopt;
}

/// An object's second word is its type, and that of `code` is `type`.
bool fits(const Image& image, Memory& memory) {
  Address type = 0;
  memory.fetch(image.code_type + sizeof type, &type, sizeof type);
  return type == image.type_type;
}
}  // namespace

std::optional<Image> find_image(pid_t pid, Memory& memory) {
  // Searching takes longer than reading every stack, and forks of one zygote all have one answer.
  static std::mutex mutex;
  static std::optional<Image> latest;
  std::unique_lock lock(mutex);
  std::optional<Image> image = latest;
  lock.unlock();
  if (image && fits(*image, memory)) return image;

  image = search_maps(pid);
  lock.lock();
  if (image) latest = image;
  return image;
}
}  // namespace viceroy::stacks
