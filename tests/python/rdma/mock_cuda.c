// Stands in for libcuda.so.1, strictly: the host cannot touch device addresses, copies run only when
// their stream is waited for, and calls need a context. It checks our logic, not NVIDIA's driver.
#define _GNU_SOURCE
#include <cuda.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

// A block is mapped twice: first as the device's addresses, and `shift` after them as its bytes.
static struct Block {
  CUdeviceptr base;
  size_t size, shift;
  int fd, pid;
} blocks[256];
static _Atomic int block_count;
static _Thread_local int contexts;

_Atomic int mock_busy;     // The program's stream has work queued.
_Atomic int mock_no_ipc;   // As for memory from an allocator of expandable segments.
_Atomic int mock_imports;  // Mappings of other processes that are open.

struct CUstream_st {
  int count;
  struct {
    CUdeviceptr to, from;
    size_t size;
  } copies[64];
};

#define IN_CONTEXT(work) (contexts > 0 ? ((work), CUDA_SUCCESS) : CUDA_ERROR_INVALID_CONTEXT)

static struct Block* block_at(CUdeviceptr address) {
  for (struct Block* block = blocks + block_count; block-- != blocks;)
    if (address - block->base < block->size) return block;
  return NULL;
}

static CUdeviceptr map(int fd, size_t size) {
  char* base = mmap(NULL, 2 * size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mmap(base + size, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0);
  blocks[block_count++] = (struct Block){(CUdeviceptr)base, size, size, fd, getpid()};
  return (CUdeviceptr)base;
}

void* mock_bytes(CUdeviceptr address) {
  const struct Block* block = block_at(address);
  return (void*)(address + (block ? block->shift : 0));
}

CUdeviceptr mock_allocate(size_t size) {
  const int fd = memfd_create("gpu", 0);
  size = (size + 65535) / 65536 * 65536;
  return ftruncate(fd, size) == 0 ? map(fd, size) : 0;
}

// As `cuMemMap` puts new memory at a given address. A card can reach it, as with nvidia-peermem.
void mock_map_segment(void* address, size_t size) {
  mmap(address, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  blocks[block_count++] = (struct Block){(CUdeviceptr)address, size};
}

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, const char** text) { return *text = "mock", 0; }
CUresult cuDeviceGetCount(int* count) { return *count = 2, 0; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, 0; }
CUresult cuDeviceGetPCIBusId(char* id, int size, CUdevice gpu) { return strcpy(id, "0:3B:0"), 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* made, CUdevice gpu) { return *made = (CUcontext)1, 0; }
CUresult cuCtxPushCurrent(CUcontext context) { return ++contexts, 0; }
CUresult cuCtxPopCurrent(CUcontext* context) { return IN_CONTEXT(--contexts); }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) { return CUDA_SUCCESS; }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return IN_CONTEXT(*status = CU_STREAM_CAPTURE_STATUS_NONE);
}
CUresult cuEventCreate(CUevent* event, unsigned flags) { return IN_CONTEXT(*event = (CUevent)1); }
CUresult cuEventDestroy(CUevent event) { return CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent event, CUstream stream) { return IN_CONTEXT(0); }
CUresult cuEventQuery(CUevent event) { return mock_busy ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS; }
CUresult cuMemAlloc(CUdeviceptr* to, size_t size) { return IN_CONTEXT(*to = mock_allocate(size)); }
CUresult cuMemFree(CUdeviceptr address) { return CUDA_SUCCESS; }
CUresult cuMemHostAlloc(void** to, size_t size, unsigned flags) {
  return IN_CONTEXT(*to = malloc(size));
}
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr address) {
  return IN_CONTEXT(*(unsigned long long*)value = block_at(address) - blocks);
}
CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* size, CUdeviceptr address) {
  return IN_CONTEXT((*base = block_at(address)->base, *size = block_at(address)->size));
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return IN_CONTEXT(*stream = calloc(1, sizeof **stream));
}
CUresult cuStreamDestroy(CUstream stream) { return free(stream), 0; }
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return IN_CONTEXT(stream->copies[stream->count++] = ((typeof(*stream->copies)){to, from, size}));
}
CUresult cuStreamSynchronize(CUstream stream) {
  for (int n = 0; n < stream->count; ++n)
    memcpy(mock_bytes(stream->copies[n].to), mock_bytes(stream->copies[n].from),
           stream->copies[n].size);
  return stream->count = 0;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr base) {
  if (mock_no_ipc || block_at(base)->base != base) return CUDA_ERROR_INVALID_VALUE;
  return IN_CONTEXT(memcpy(handle, block_at(base), sizeof(struct Block)));
}
CUresult cuIpcOpenMemHandle(CUdeviceptr* base, CUipcMemHandle handle, unsigned flags) {
  struct Block theirs;
  char path[64];
  memcpy(&theirs, &handle, sizeof theirs);
  if (theirs.pid == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
  snprintf(path, sizeof path, "/proc/%d/fd/%d", theirs.pid, theirs.fd);
  return IN_CONTEXT((++mock_imports, *base = map(open(path, O_RDWR), theirs.size)));
}
CUresult cuIpcCloseMemHandle(CUdeviceptr base) {
  return IN_CONTEXT((--mock_imports, mprotect(mock_bytes(base), block_at(base)->size, PROT_NONE)));
}
