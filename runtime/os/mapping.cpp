#include "os/mapping.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include "os/error.hpp"

namespace viceroy::os {
Mapping::Mapping(const Fd& file, std::size_t size, Access access, std::size_t offset) {
  const int protection = access == Access::read ? PROT_READ : PROT_READ | PROT_WRITE;
  const int sharing = access == Access::copy_on_write ? MAP_PRIVATE : MAP_SHARED;
  void* address =
      ::mmap(nullptr, size, protection, sharing, file.get(), static_cast<off_t>(offset));
  check(address == MAP_FAILED ? -1 : 0, "cannot map a file into memory");
  data_ = static_cast<char*>(address);
  size_ = size;
}

Fd Mapping::restore(const std::filesystem::path& path, std::size_t size) {
  const std::filesystem::path unfinished = path.string() + ".new";
  Fd file = Fd::open(unfinished, O_RDWR | O_CREAT | O_TRUNC);
  file.write_all({data_, size});
  void* address =
      ::mmap(data_, size_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file.get(), 0);
  check(address == MAP_FAILED ? -1 : 0, "cannot map a file into memory");
  std::filesystem::rename(unfinished, path);
  return file;
}

Mapping::~Mapping() {
  if (data_ != nullptr) ::munmap(data_, size_);
}
}  // namespace viceroy::os
