#include "host/runtime.h"

#include <atomic>
#include <map>
#include <stdexcept>
#include <string>

#include "host/registry.h"

namespace quire {
namespace {

struct DeviceState {
  FaultRecord* fault;  // Pinned; unified addressing gives it one address on both sides.
  bool overlaps;       // Whether the code that this GPU runs waits for its predecessor itself.
};

// Python's lock guards these.
std::map<int, DeviceState> devices;
int64_t launches = 0;

// For the current device.
DeviceState make_state() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, probe_kernel()), "find the kernels");
  prepare_common_kernels();
  // The first call may come during a graph capture, which forbids allocation unless relaxed.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode), "relax the capture mode");
  void* memory = nullptr;
  const cudaError_t status =
      cudaHostAlloc(&memory, sizeof(FaultRecord), cudaHostAllocMapped | cudaHostAllocPortable);
  check(cudaThreadExchangeStreamCaptureMode(&mode), "restore the capture mode");
  check(status, "allocate the fault record");
  return {new (memory) FaultRecord{}, attributes.ptxVersion >= 90};
}

const DeviceState& state_of(int device) {
  const auto found = devices.find(device);
  return found != devices.end() ? found->second
                                : devices.emplace(device, make_state()).first->second;
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("Quire could not ") + action + ": " +
                           cudaGetErrorString(status));
}

bool has_code_for(int device) {
  const Context context(device, 0);
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe_kernel());
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
      status == cudaErrorUnsupportedPtxVersion) {
    cudaGetLastError();
    return false;
  }
  check(status, "find the kernels");
  return true;
}

std::optional<FaultRecord> take_fault(int device) {
  const auto found = devices.find(device);
  if (found == devices.end()) return std::nullopt;
  FaultRecord& record = *found->second.fault;
  const std::atomic_ref state(record.state);
  if (state.load() != FaultRecord::kWritten) return std::nullopt;
  const FaultRecord fault = record;
  state.store(FaultRecord::kFree);
  return fault;
}

int64_t launch_count() { return launches; }

Context::Context(int device, uintptr_t stream)
    : device_(device), stream_(reinterpret_cast<cudaStream_t>(stream)) {
  check(cudaGetDevice(&previous_), "find the current device");
  // Even for the current device: this binds its context to a new thread, as TMA's encoder needs.
  check(cudaSetDevice(device), "select the tensors' device");
}

Context::~Context() {
  if (previous_ != device_) cudaSetDevice(previous_);
}

FaultRecord* Context::fault_record() const { return state_of(device_).fault; }

int Context::prepare(const void* kernel, int threads, int shared_bytes) const {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "reserve a kernel's shared memory");
  int blocks = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes),
        "find a kernel's occupancy");
  if (blocks == 0) throw std::runtime_error("a Quire kernel does not fit this GPU's SMs");
  return blocks;
}

cudaLaunchConfig_t Context::configure(Grid grid, cudaLaunchAttribute* attributes) const {
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {2, 1, 1};
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(grid.blocks << grid.paired);
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream_;
  config.attrs = attributes;
  config.numAttrs = state_of(device_).overlaps + grid.paired;  // A GPU with pairs overlaps.
  ++launches;
  return config;
}

}  // namespace quire
